//! All of an environment that follows from the config alone, without running a user's code.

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

#[derive(Clone, Debug)]
pub struct EnvConfig {
    /// `None` for `[env]`.
    pub name: Option<String>,
    pub settings: EnvSettings,
    /// Those of `[games]`.
    pub games: GameSettings,
    /// `rl.steps`, which reward functions can read.
    pub rl_steps: u64,
    /// `[harness]`, with this environment's own texts, and only the options that its tasks can use.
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

    pub fn needs_sandbox(&self) -> bool {
        self.has_puzzles() || self.harness.python != PythonTool::None
    }

    /// Its section in the config.
    pub fn section(&self) -> String {
        self.name.as_ref().map_or("env".to_owned(), |name| format!("envs.{name}"))
    }

    /// What traces and adapters record of its harness. Code is known by its name and not its
    /// file, which may move. For plain puzzles it is [`Harness::record`].
    pub fn record(&self) -> Value {
        let mut record = self.harness.record();
        if !self.has_puzzles() {
            let tools = self.harness.built_in_tools();
            let (tools, kind): (Vec<_>, _) =
                (tools.iter().map(tool_name).collect(), self.settings.kind);
            record = json!({"kind": kind, "prompt": self.harness.prompt, "python": self.harness.python, "tools": tools});
        }
        if let Some(digest) = self.kind().wording_digest() {
            record["wording"] = digest.into();
        }
        let Harness { system, template, tools, personas, .. } = &self.harness;
        let attribute = |name: &String| name.rsplit(':').next().map(str::to_owned);
        let own = [
            ("name", json!(self.name)),
            ("class", json!(self.settings.class.as_ref().map(attribute))),
            ("system", json!(system)),
            ("template", json!(template)),
            ("functions", tools.iter().map(attribute).collect()),
            ("personas", json!(personas)),
        ];
        for (key, value) in
            own.into_iter().filter(|(_, value)| !value.is_null() && *value != json!([]))
        {
            record[key] = value;
        }
        record
    }

    /// The files that the config names for its code, which may hold answers.
    pub fn code_files(&self) -> impl Iterator<Item = PathBuf> {
        let places = self.code().filter_map(|name| Some(name.rsplit_once(':')?.0));
        places.filter(|place| place.ends_with(".py")).map(PathBuf::from)
    }

    /// Whether it is the built-in environment of puzzles, with nothing of the user's.
    pub(crate) fn is_plain(&self) -> bool {
        !self.needs_workers() && self.record() == self.harness.record() && !self.has_own_scale()
    }

    /// Whether a reward is other than the share of a puzzle's outputs that are right.
    pub(crate) fn has_own_scale(&self) -> bool {
        let EnvSettings { rewards, own_reward_weight, .. } = &self.settings;
        !self.has_puzzles() || !rewards.is_empty() || *own_reward_weight != 1.0
    }

    /// Whether more than its prompt can tell one row's task from another's.
    pub(crate) fn has_state(&self) -> bool {
        self.settings.class.is_some() || self.settings.url.is_some()
    }

    pub(crate) fn needs_workers(&self) -> bool {
        self.has_state() || self.code().next().is_some()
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
        match (&self.harness.system, &mut messages[0]) {
            (Some(system), Message::System(own)) => *own = format!("{system}\n\n{own}"),
            (Some(system), _) => messages.insert(0, Message::System(system.clone())),
            (None, _) => {}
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

    /// The names of the user's class, reward functions and tools.
    fn code(&self) -> impl Iterator<Item = &String> {
        self.settings.class.iter().chain(&self.settings.rewards).chain(&self.harness.tools)
    }
}
