//! The kinds of task that `env.kind` can name.
//!
//! To add one, write a module that implements [`TaskKind`] and [`Task`], and name it in `KINDS`.
//! Every command can then read, play, train on and evaluate such tasks.

use std::borrow::Cow;
use std::fmt;
use std::ops::Deref;
use std::sync::{Arc, LazyLock};

use anyhow::Result;
use arc_data::files::bad_input;
use arc_data::puzzles::Catalog;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_json::{Value, json};

use crate::config::EnvConfig;
use crate::source::{PUZZLES, TaskSource};
use crate::task::Task;

const KINDS: &[&dyn TaskKind] = &[
    &crate::puzzles::Puzzles,
    &crate::games::Games,
    &crate::rows::PythonRows,
    &crate::rows::OpenEnvRows,
];

/// What all tasks of one kind have in common.
pub trait TaskKind: Sync {
    /// The value of `env.kind` that selects it.
    fn name(&self) -> &'static str;

    /// One or two sentences for the reference of the config.
    fn description(&self) -> &'static str;

    /// The tasks of one entry of a `tasks` list.
    fn read(&self, source: &TaskSource, reading: TaskReading) -> Result<Vec<Arc<dyn Task>>>;

    /// Checks an entry that has `generate`, without making its tasks if that takes long.
    fn check_generation(&self, _source: &TaskSource) -> Result<()> {
        let message = "`generate` makes puzzles, and its environment takes rows";
        Err(bad_input(message, format!("add `env = \"{PUZZLES}\"` to that entry")))
    }

    /// The hint for a config that lacks a list of tasks.
    fn how_to_list_tasks(&self) -> &'static str {
        "name JSON Lines or Parquet there, with a row for each task"
    }

    /// The name of the reward that the built-in environment gives. Without one, the user's class,
    /// server or functions must give the reward.
    fn reward_name(&self, _config: &EnvConfig) -> Option<&'static str> {
        None
    }

    /// Whether episodes have the `python` tool even if the config does not name `harness.python`.
    fn has_python_tool(&self) -> bool {
        false
    }

    /// Whether its environment implements [`arc_rollout::Env::teacher_turn`].
    fn has_built_in_teacher(&self) -> bool {
        false
    }

    /// The Python packages that hold its answers or rules, and which a model's code must not read.
    fn hidden_packages(&self) -> &'static [&'static str] {
        &[]
    }

    /// A digest of the texts that it shows a model, so that an edit of them is noticed.
    fn wording_digest(&self) -> Option<String> {
        None
    }

    /// The values of its own settings that decide episodes and rewards. A stored episode is played
    /// again once one of them has changed.
    fn deciding_settings(&self, _config: &EnvConfig) -> Vec<Value> {
        Vec::new()
    }
}

/// What [`TaskKind::read`] needs beside the entry.
#[derive(Clone, Copy)]
pub struct TaskReading<'a> {
    /// The datasets that can be named in place of a path.
    pub catalog: &'a Catalog,
    /// Training refuses a task without answers. Evaluation can still write a submission for it.
    pub needs_answers: bool,
}

/// The value of `env.kind`.
#[derive(Clone, Copy)]
pub struct EnvKind(pub &'static dyn TaskKind);

impl EnvKind {
    pub const PUZZLES: Self = Self(&crate::puzzles::Puzzles);
    pub const GAMES: Self = Self(&crate::games::Games);
    pub const PYTHON: Self = Self(&crate::rows::PythonRows);
    pub const OPENENV: Self = Self(&crate::rows::OpenEnvRows);
}

impl Default for EnvKind {
    fn default() -> Self {
        Self::PUZZLES
    }
}

impl Deref for EnvKind {
    type Target = dyn TaskKind;

    fn deref(&self) -> &Self::Target {
        self.0
    }
}

impl PartialEq for EnvKind {
    fn eq(&self, other: &Self) -> bool {
        self.name() == other.name()
    }
}

impl fmt::Debug for EnvKind {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

impl Serialize for EnvKind {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

impl<'de> Deserialize<'de> for EnvKind {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        static NAMES: LazyLock<Vec<&str>> =
            LazyLock::new(|| KINDS.iter().map(|kind| kind.name()).collect());

        let name = String::deserialize(deserializer)?;
        match KINDS.iter().find(|kind| kind.name() == name) {
            Some(kind) => Ok(Self(*kind)),
            None => Err(de::Error::unknown_variant(&name, &NAMES)),
        }
    }
}

impl JsonSchema for EnvKind {
    fn schema_name() -> Cow<'static, str> {
        "EnvKind".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let choice = |kind: &&dyn TaskKind| json!({"type": "string", "const": kind.name(), "description": kind.description()});
        let choices: Vec<Value> = KINDS.iter().map(choice).collect();
        json_schema!({"oneOf": choices})
    }
}
