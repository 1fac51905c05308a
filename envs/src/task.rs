//! One task, of whatever kind: its prompt, its identity, and the environment that plays it.

use std::fmt::Debug;
use std::ops::Deref;
use std::sync::Arc;

use anyhow::Result;
use arc_data::files::Fingerprint;
use arc_data::puzzles::Problem;
use arc_data::traces::{Message, python_json};
use arc_rollout::EnvBuilder;
use serde_json::Value;

use crate::resources::{EnvResources, TaskSettings};

/// A puzzle, a game, a row of a dataset, or a task of any other [`crate::TaskKind`].
pub trait Task: Debug + Send + Sync {
    /// Unique within the task's source.
    fn id(&self) -> &str;

    /// The same task under another id.
    fn renamed(&self, id: String) -> Arc<dyn Task>;

    /// The task's fields, as an object. They are stored beside its episodes, and given to the user's
    /// `reset` and reward functions.
    fn to_json(&self) -> Value;

    /// The opening messages, before the config's system prompt and template are applied.
    fn prompt(&self, settings: TaskSettings) -> Vec<Message>;

    /// The built-in part of the task's environment: its tools, and its reward if it has one. The
    /// user's tools and reward functions are added around it.
    fn environment<'a>(&self, resources: EnvResources<'a>) -> Result<Box<dyn EnvBuilder + 'a>>;

    /// A key that two tasks share exactly if they are the same task, whatever their ids. It keeps
    /// evaluation tasks out of training. Puzzles have none: they are compared grid by grid, so that
    /// a turned or recoloured copy is found too.
    fn overlap_key(&self) -> Option<String>;

    /// The texts that [`fingerprint`] hashes. A change to them makes stored runs look different.
    fn fingerprint_parts(&self) -> Vec<String> {
        let mut parts = vec![self.id().to_owned()];
        parts.extend(self.overlap_key());
        parts
    }

    /// Whether the prompt tells this task from others, so that a trace of it can be recognised.
    fn has_distinct_prompt(&self) -> bool {
        true
    }

    /// What error messages call the task.
    fn title(&self) -> String {
        format!("row {}", self.id())
    }

    /// The names of the arguments that a user's function can ask for.
    fn field_names(&self) -> Vec<String> {
        match self.to_json() {
            Value::Object(fields) => fields.into_iter().map(|(name, _)| name).collect(),
            _ => Vec::new(),
        }
    }

    /// Each name that `harness.template` can use as `{{NAME}}` beside `prompt`, with its text.
    fn template_fields(&self, _settings: TaskSettings) -> Vec<(String, String)> {
        let Value::Object(fields) = self.to_json() else { return Vec::new() };
        let as_text = |(name, value): (String, Value)| match value {
            Value::Null => None,
            Value::String(text) => Some((name, text)),
            other => Some((name, python_json(&other))),
        };
        fields.into_iter().filter_map(as_text).collect()
    }

    /// The `task` argument of the functions in `harness.tools`. It must hold no answers.
    fn for_tools(&self) -> Value {
        Value::Null
    }

    /// Whether the built-in environment's first message, such as a game's first board, is added
    /// to the prompt.
    fn opens_with_observation(&self) -> bool {
        false
    }

    /// A random variation with the same id, for `rl.augment`.
    fn augmented(&self, _seed: u64) -> Option<Arc<dyn Task>> {
        None
    }

    /// The task as a puzzle, for what only puzzles have: grids to compare, vote on and submit.
    fn puzzle(&self) -> Option<&Problem> {
        None
    }
}

/// A task, with the name of the environment that it is played in.
#[derive(Clone, Debug)]
pub struct EnvTask {
    /// `None` is the config's `[env]`.
    pub env: Option<String>,
    pub task: Arc<dyn Task>,
}

impl EnvTask {
    pub fn new(env: Option<String>, task: impl Task + 'static) -> Self {
        Self { env, task: Arc::new(task) }
    }
}

impl Deref for EnvTask {
    type Target = dyn Task;

    fn deref(&self) -> &Self::Target {
        &*self.task
    }
}

impl PartialEq for EnvTask {
    fn eq(&self, other: &Self) -> bool {
        self.env == other.env && self.id() == other.id() && self.to_json() == other.to_json()
    }
}

/// Identifies a set of tasks, whatever their order. For the puzzles of `[env]` it equals
/// [`arc_data::puzzles::fingerprint`], which runs have stored.
pub fn fingerprint<'a>(tasks: impl IntoIterator<Item = &'a EnvTask>) -> String {
    let of_task =
        |task: &EnvTask| Fingerprint::of(task.fingerprint_parts().iter().chain(&task.env));
    let mut fingerprints: Vec<String> = tasks.into_iter().map(of_task).collect();
    fingerprints.sort();
    Fingerprint::of(fingerprints)
}
