//! All of an environment that follows from the config alone, without running a user's code.

use std::path::PathBuf;

use anyhow::Result;
use arc_data::files::{bad_input, suggest};
use arc_data::traces::{Message, python_json};
use arc_rollout::tool_name;
use serde_json::{Value, json};

use crate::games::{GameSettings, instructions, wording_digest};
use crate::puzzles::{Harness, Prompt, PythonTool};
use crate::settings::{CustomHarness, EnvKind, EnvSettings};
use crate::task::Input;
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
    /// For rows, it has only what they can use.
    pub(crate) harness: Harness,
    pub(crate) custom: CustomHarness,
}

impl EnvConfig {
    pub fn new(
        name: Option<&str>,
        settings: EnvSettings,
        mut harness: Harness,
        custom: &CustomHarness,
    ) -> Self {
        let mut custom = custom.clone();
        custom.system = settings.system.clone().or(custom.system).filter(|text| !text.is_empty());
        custom.template =
            settings.template.clone().or(custom.template).filter(|text| !text.is_empty());
        if settings.kind != EnvKind::Puzzles {
            let has_python = custom.names_python || settings.kind == EnvKind::Games;
            let python = if has_python { harness.python } else { PythonTool::None };
            harness = Harness { prompt: harness.prompt, python, ..Harness::default() };
        }
        Self {
            name: name.map(str::to_owned),
            settings,
            games: GameSettings::default(),
            rl_steps: 0,
            harness,
            custom,
        }
    }

    pub fn has_puzzles(&self) -> bool {
        self.settings.kind == EnvKind::Puzzles
    }

    pub fn has_games(&self) -> bool {
        self.settings.kind == EnvKind::Games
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
            let tools = self.harness.tools();
            let (tools, kind): (Vec<_>, _) =
                (tools.iter().map(tool_name).collect(), self.settings.kind);
            record = json!({"kind": kind, "prompt": self.harness.prompt, "python": self.harness.python, "tools": tools});
        }
        if self.has_games() {
            record["wording"] = wording_digest().into();
        }
        let CustomHarness { system, template, tools, personas, .. } = &self.custom;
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

    /// Those of these tools that the prompt offers.
    pub(crate) fn announced(&self, tools: &[Value]) -> Vec<Value> {
        if self.harness.prompt == Prompt::Full { tools.to_vec() } else { Vec::new() }
    }

    /// The opening messages, up to what the environment's `reset` adds. The last is the user's.
    pub(crate) fn messages(&self, input: Input) -> Result<Vec<Message>> {
        let mut messages = match input {
            Input::Puzzle(puzzle) => vec![Message::User(self.harness.request(puzzle))],
            Input::Row(_) if self.has_games() => {
                vec![Message::User(instructions(self.harness.prompt).to_owned())]
            }
            Input::Row(row) => row.prompt.clone(),
        };
        let mut request = match messages.pop_if(|last| matches!(last, Message::User(_))) {
            Some(Message::User(text)) => text,
            _ => String::new(),
        };
        if let Some(template) = &self.custom.template {
            request = self.fill(template, &request, input)?;
        }
        if let (Input::Row(row), true, false) = (input, request.is_empty(), self.has_state()) {
            let hint =
                r#"give it a `prompt`, or make one with `harness.template = "{{question}}"`"#;
            return Err(bad_input(format!("row {} has no prompt", row.id), hint));
        }
        messages.push(Message::User(request));
        match (&self.custom.system, &mut messages[0]) {
            (Some(system), Message::System(own)) => *own = format!("{system}\n\n{own}"),
            (Some(system), _) => messages.insert(0, Message::System(system.clone())),
            (None, _) => {}
        }
        Ok(messages)
    }

    fn fill(&self, template: &str, prompt: &str, input: Input) -> Result<String> {
        let value_of = |name: &str| match (name, input) {
            ("prompt", _) => Some(prompt.to_owned()).filter(|text| !text.is_empty()),
            ("grids", Input::Puzzle(puzzle)) => Some(self.harness.grids(puzzle)),
            (_, Input::Puzzle(_)) => None,
            (_, Input::Row(row)) => match row.fields.get(name)? {
                Value::Null => None,
                Value::String(text) => Some(text.clone()),
                other => Some(python_json(other)),
            },
        };
        fill(template, value_of).map_err(|name| {
            let (task, hint) = match input {
                Input::Puzzle(_) => ("a puzzle".to_owned(), suggest(name, ["prompt", "grids"])),
                Input::Row(row) => {
                    let given = row.fields.iter().filter(|(_, value)| !value.is_null());
                    (format!("row {}", row.id), suggest(name, given.map(|(key, _)| &key[..])))
                }
            };
            bad_input(format!("the template has {{{{{name}}}}}, and {task} has no `{name}`"), hint)
        })
    }

    fn code(&self) -> impl Iterator<Item = &String> {
        self.settings.class.iter().chain(&self.settings.rewards).chain(&self.custom.tools)
    }
}
