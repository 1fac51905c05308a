//! The rows of any dataset as tasks. Apart from `prompt`, only the user's code understands their fields.

mod reading;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use arc_data::files::bad_input;
use arc_data::traces::{Conversation, Message, ToolCall, ToolResult};
use arc_rollout::{Ending, Env, EnvBuilder, EnvStart, Outcome, PythonSession, Segment};
use arc_sandbox::{Sandbox, Start};
use serde_json::Value;

pub use self::reading::Row;
pub(crate) use self::reading::key_of_fields;
use self::reading::read_rows;
use crate::harness::PythonTool;
use crate::kind::{TaskKind, TaskReading};
use crate::resources::{EnvResources, TaskSettings};
use crate::source::TaskSource;
use crate::task::Task;

/// Rows that the user's class and reward functions play.
pub(crate) struct PythonRows;

/// Rows that an OpenEnv server plays.
pub(crate) struct OpenEnvRows;

impl TaskKind for PythonRows {
    fn name(&self) -> &'static str {
        "python"
    }

    fn description(&self) -> &'static str {
        "Rows of JSON Lines or Parquet, with `class`, `rewards` or both."
    }

    fn read(&self, source: &TaskSource, _: TaskReading) -> Result<Vec<Arc<dyn Task>>> {
        rows_of(source)
    }
}

impl TaskKind for OpenEnvRows {
    fn name(&self) -> &'static str {
        "openenv"
    }

    fn description(&self) -> &'static str {
        "Rows of JSON Lines or Parquet, played on the OpenEnv server at `url`."
    }

    fn read(&self, source: &TaskSource, _: TaskReading) -> Result<Vec<Arc<dyn Task>>> {
        rows_of(source)
    }
}

fn rows_of(source: &TaskSource) -> Result<Vec<Arc<dyn Task>>> {
    let path = Path::new(&source.source);
    if !path.exists() && source.source.to_lowercase().starts_with("arc-agi") {
        let message = format!("`{}` has puzzles, and its environment takes rows", source.source);
        let hint = r#"write the entry as { source = "...", env = "puzzles" }"#;
        return Err(bad_input(message, hint));
    }
    let rows = source.pick(read_rows(path)?, |row| &row.id)?;
    Ok(rows.into_iter().map(|row| Arc::new(row) as Arc<dyn Task>).collect())
}

impl Task for Row {
    fn id(&self) -> &str {
        &self.id
    }

    fn renamed(&self, id: String) -> Arc<dyn Task> {
        let mut row = self.clone();
        row.id = id;
        Arc::new(row)
    }

    fn to_json(&self) -> Value {
        self.fields.clone().into()
    }

    fn prompt(&self, _: TaskSettings) -> Vec<Message> {
        self.prompt.clone()
    }

    fn environment<'a>(&self, resources: EnvResources<'a>) -> Result<Box<dyn EnvBuilder + 'a>> {
        Ok(Box::new(RowEnvBuilder {
            id: self.id.clone(),
            sandbox: resources.sandbox,
            is_stateful: resources.settings.harness.python == PythonTool::Stateful,
        }))
    }

    fn overlap_key(&self) -> Option<String> {
        Some(self.key())
    }
}

struct RowEnvBuilder<'a> {
    id: String,
    sandbox: Option<&'a Sandbox>,
    is_stateful: bool,
}

/// A row's built-in environment has only the `python` tool, and only if the config asks for it. The
/// interpreter gets none of the row's fields, which may hold the answer.
struct RowEnv<'a> {
    python: Option<PythonSession<'a>>,
}

impl EnvBuilder for RowEnvBuilder<'_> {
    fn id(&self) -> &str {
        &self.id
    }

    fn build(&self, start: EnvStart) -> Box<dyn Env + '_> {
        let no_variables = Start { seed: start.seed, ..Start::default() };
        let python =
            self.sandbox.map(|sandbox| PythonSession::new(sandbox, no_variables, self.is_stateful));
        Box::new(RowEnv { python })
    }

    /// The builder that wraps this one stores the row.
    fn to_json(&self) -> Value {
        Value::Null
    }
}

impl Env for RowEnv<'_> {
    fn reset(&mut self) -> Result<Conversation> {
        Ok(Conversation::default())
    }

    fn call(&mut self, call: &ToolCall) -> Result<ToolResult> {
        self.python.as_mut().context("the `python` tool needs a sandbox")?.call(call)
    }

    fn finish(self: Box<Self>, _: &[Segment], _: Ending) -> Result<Outcome> {
        Ok(Outcome::default())
    }
}
