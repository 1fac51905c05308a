//! Everything about an environment that follows from the config alone, without running a user's code.

use std::path::PathBuf;

use anyhow::Result;
use arc_data::files::{bad_input, suggest};
use arc_data::traces::Message;
use arc_rollout::tool_name;
use serde_json::{Value, json};

use crate::games::GameSettings;
use crate::harness::{Harness, PythonTool};
use crate::kinds::EnvKind;
use crate::resources::TaskSettings;
use crate::settings::EnvSettings;
use crate::task::Task;
use crate::template::fill;

/// The settings of one environment, together with the other parts of the config that it reads.
#[derive(Clone, Debug)]
pub struct EnvConfig {
    /// The name in `[envs.NAME]`, or `None` for `[env]`.
    pub name: Option<String>,
    pub settings: EnvSettings,
    /// The `[games]` section.
    pub games: GameSettings,
    /// `rl.steps`, which reward functions can read.
    pub rl_steps: u64,
    /// The `[harness]` section, with this environment's system prompt and template, and without the
    /// options that its tasks cannot use.
    pub harness: Harness,
}

impl EnvConfig {
    pub fn new(name: Option<&str>, settings: EnvSettings, harness: &Harness) -> Self {
        let mut harness = if settings.kind == EnvKind::PUZZLES {
            harness.clone()
        } else {
            harness.without_puzzle_options()
        };
        if !harness.names_python && !settings.kind.has_python_tool() {
            harness.python = PythonTool::None;
        }

        // An environment can switch the harness's text off by giving an empty one.
        harness.system = settings.system.clone().or(harness.system).filter(|text| !text.is_empty());
        harness.template =
            settings.template.clone().or(harness.template).filter(|text| !text.is_empty());

        Self {
            name: name.map(str::to_owned),
            settings,
            games: GameSettings::default(),
            rl_steps: 0,
            harness,
        }
    }

    pub fn kind(&self) -> EnvKind {
        self.settings.kind
    }

    pub fn task_settings(&self) -> TaskSettings<'_> {
        TaskSettings { harness: &self.harness, games: &self.games }
    }

    pub fn has_puzzles(&self) -> bool {
        self.settings.kind == EnvKind::PUZZLES
    }

    pub fn has_games(&self) -> bool {
        self.settings.kind == EnvKind::GAMES
    }

    /// Whether episodes run code that the model wrote.
    pub fn needs_sandbox(&self) -> bool {
        self.has_puzzles() || self.harness.python != PythonTool::None
    }

    /// The name of the environment's section in the config, for messages.
    pub fn section(&self) -> String {
        self.name.as_ref().map_or("env".to_owned(), |name| format!("envs.{name}"))
    }

    /// What traces and adapters record of the environment's harness. The user's code is recorded by
    /// name and without its file, which may move. For plain puzzles this equals [`Harness::record`].
    pub fn record(&self) -> Value {
        let mut record = self.built_in_record();

        let harness = &self.harness;
        let user_entries = [
            ("name", json!(self.name)),
            ("class", json!(self.settings.class.as_deref().map(attribute_name))),
            ("system", json!(harness.system)),
            ("template", json!(harness.template)),
            ("functions", harness.tools.iter().map(|tool| attribute_name(tool)).collect()),
            ("personas", json!(harness.personas)),
        ];
        for (key, value) in user_entries {
            let is_unset = value.is_null() || value == json!([]);
            if !is_unset {
                record[key] = value;
            }
        }
        record
    }

    /// The part of [`Self::record`] that holds nothing of the user's.
    fn built_in_record(&self) -> Value {
        let mut record = if self.has_puzzles() {
            self.harness.record()
        } else {
            let tools = self.harness.built_in_tools();
            let tool_names: Vec<&str> = tools.iter().map(tool_name).collect();
            json!({
                "kind": self.kind(),
                "prompt": self.harness.prompt,
                "python": self.harness.python,
                "tools": tool_names,
            })
        };
        if let Some(digest) = self.kind().wording_digest() {
            record["wording"] = digest.into();
        }
        record
    }

    /// The Python files that the config names. They may hold answers, so the sandbox hides them.
    pub fn code_files(&self) -> impl Iterator<Item = PathBuf> {
        let locations = self.code_names().filter_map(|name| Some(name.rsplit_once(':')?.0));
        locations.filter(|location| location.ends_with(".py")).map(PathBuf::from)
    }

    /// Whether this is the built-in environment of puzzles, with nothing of the user's.
    pub(crate) fn is_plain(&self) -> bool {
        !self.needs_workers() && self.record() == self.harness.record() && !self.has_own_scale()
    }

    /// Whether the reward is anything but the share of a puzzle's test outputs that are right.
    pub(crate) fn has_own_scale(&self) -> bool {
        let EnvSettings { rewards, own_reward_weight, .. } = &self.settings;
        !self.has_puzzles() || !rewards.is_empty() || *own_reward_weight != 1.0
    }

    /// Whether a class or a server plays the episodes. Rows with equal prompts can then still be
    /// different tasks.
    pub fn has_state(&self) -> bool {
        self.settings.class.is_some() || self.settings.url.is_some()
    }

    /// Whether any Python of the user's, or a client of their server, has to run.
    pub(crate) fn needs_workers(&self) -> bool {
        self.has_state() || self.code_names().next().is_some()
    }

    /// A task's opening messages with the system prompt and the template applied, but without what
    /// the environment's `reset` adds. The last message is the user's.
    pub fn opening_messages(&self, task: &dyn Task) -> Result<Vec<Message>> {
        let mut messages = task.prompt(self.task_settings());
        let mut request = match messages.pop_if(|last| matches!(last, Message::User(_))) {
            Some(Message::User(text)) => text,
            _ => String::new(),
        };
        if let Some(template) = &self.harness.template {
            request = self.fill_template(template, &request, task)?;
        }
        if request.is_empty() && !self.has_state() {
            let hint =
                r#"give it a `prompt`, or make one with `harness.template = "{{question}}"`"#;
            return Err(bad_input(format!("{} has no prompt", task.title()), hint));
        }
        messages.push(Message::User(request));

        if let Some(system) = &self.harness.system {
            match &mut messages[0] {
                Message::System(task_system) => *task_system = format!("{system}\n\n{task_system}"),
                _ => messages.insert(0, Message::System(system.clone())),
            }
        }
        Ok(messages)
    }

    fn fill_template(&self, template: &str, prompt: &str, task: &dyn Task) -> Result<String> {
        let mut fields = task.template_fields(self.task_settings());
        fields.retain(|(name, _)| name != "prompt");
        if !prompt.is_empty() {
            fields.insert(0, ("prompt".to_owned(), prompt.to_owned()));
        }

        let text_of = |name: &str| {
            let (_, text) = fields.iter().find(|(known, _)| known == name)?;
            Some(text.clone())
        };
        fill(template, text_of).map_err(|name| {
            let message =
                format!("the template has {{{{{name}}}}}, and {} has no `{name}`", task.title());
            bad_input(message, suggest(name, fields.iter().map(|(known, _)| known.as_str())))
        })
    }

    /// The user's class, reward functions and tools, each as `file.py:name` or `module:name`.
    fn code_names(&self) -> impl Iterator<Item = &String> {
        self.settings.class.iter().chain(&self.settings.rewards).chain(&self.harness.tools)
    }
}

/// The `name` in `file.py:name` or `module:name`.
pub(crate) fn attribute_name(code_name: &str) -> &str {
    code_name.rsplit_once(':').map_or(code_name, |(_, name)| name)
}
