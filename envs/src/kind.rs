//! What a kind of task implements, beside [`Task`] for each of its tasks. `kinds.rs` lists the kinds.

use std::sync::Arc;

use anyhow::Result;
use arc_data::files::bad_input;
use arc_data::puzzles::Catalog;
use serde_json::Value;

use crate::resources::TaskSettings;
use crate::source::{PUZZLES, TaskSource};
use crate::task::Task;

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
    fn reward_name(&self, _settings: TaskSettings) -> Option<&'static str> {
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
    fn deciding_settings(&self, _settings: TaskSettings) -> Vec<Value> {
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
