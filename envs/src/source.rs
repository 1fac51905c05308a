//! An entry of a config's list of tasks.

use std::collections::HashSet;

use anyhow::Result;
use arc_data::files::bad_input;
use serde::{Deserialize, Serialize};

use crate::puzzles::generators::Generation;

/// The name of the built-in environment that has puzzles with the default settings. A section
/// `[envs.puzzles]` replaces it.
pub const PUZZLES: &str = "puzzles";

/// An entry of a `tasks` list. It is either the name or path of a dataset, or a table with these keys.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct TaskSource {
    /// A dataset's name or a path. It is empty for generated tasks.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub source: String,
    /// Generates puzzles or games of the built-in families, in place of reading a `source`.
    pub generate: Option<Generation>,
    /// The entry's name in reports. By default this is the `source`, or "generated".
    pub label: Option<String>,
    /// If set, only the tasks with these ids are used.
    pub ids: Option<Vec<String>>,
    /// The environment that the tasks are played in: the NAME of a section `[envs.NAME]`, or "puzzles".
    /// If unset, the section `[env]` applies.
    pub env: Option<String>,
    /// Only for `rl.tasks`. If any entry has a weight, groups are drawn from the entries in proportion
    /// to their weights, whatever their sizes. An entry without a weight then has the weight 1. If no
    /// entry has a weight, the tasks of all entries are pooled.
    pub weight: Option<f64>,
}

impl From<&str> for TaskSource {
    fn from(source: &str) -> Self {
        Self {
            source: source.to_owned(),
            generate: None,
            label: None,
            ids: None,
            env: None,
            weight: None,
        }
    }
}

impl TryFrom<toml::Value> for TaskSource {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        #[derive(Deserialize)]
        #[serde(
            deny_unknown_fields,
            expecting = "a name, a path, or a table with `source` or `generate`"
        )]
        struct Table {
            source: Option<String>,
            generate: Option<Generation>,
            label: Option<String>,
            ids: Option<Vec<String>>,
            env: Option<String>,
            weight: Option<f64>,
        }

        if let Some(source) = value.as_str() {
            return Ok(source.into());
        }

        let Table { source, generate, label, ids, env, weight } =
            Table::deserialize(value).map_err(|error| error.message().to_owned())?;
        if source.is_some() == generate.is_some() {
            return Err("a table of tasks has either `source` or `generate`".to_owned());
        }
        Ok(Self { source: source.unwrap_or_default(), generate, label, ids, env, weight })
    }
}

impl TaskSource {
    /// What reports call this entry.
    pub fn label(&self) -> &str {
        let by_default = if self.generate.is_some() { "generated" } else { &self.source };
        self.label.as_deref().unwrap_or(by_default)
    }

    /// Keeps the tasks that the entry's `ids` name, or all tasks if the entry has no `ids`.
    pub fn pick<T>(&self, mut tasks: Vec<T>, id_of: fn(&T) -> &String) -> Result<Vec<T>> {
        let Some(ids) = &self.ids else { return Ok(tasks) };
        let known: HashSet<&String> = tasks.iter().map(id_of).collect();
        if let Some(id) = ids.iter().find(|id| !known.contains(id)) {
            return Err(bad_input(format!("{} has no task {id}", self.label()), "check `ids`"));
        }

        let wanted: HashSet<&String> = ids.iter().collect();
        tasks.retain(|task| wanted.contains(id_of(task)));
        Ok(tasks)
    }
}
