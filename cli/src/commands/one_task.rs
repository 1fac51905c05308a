//! Picks the one task that `grade`, `solve` and `puzzles show` work on.

use std::sync::Arc;

use anyhow::Result;
use arc_data::files::bad_input;
use arc_data::puzzles::Problem;
use arc_envs::{EnvKind, Task, TaskReading, TaskSource};
use clap::Args;

use crate::python::host;

/// Picks the task with `id` from `tasks`, which were read from `source`. Without an id, there must be
/// exactly one task.
pub(super) fn pick_task<T>(
    mut tasks: Vec<T>,
    id_of: fn(&T) -> &str,
    source: &str,
    id: Option<&str>,
) -> Result<T> {
    if let Some(id) = id {
        tasks.retain(|task| id_of(task) == id);
    }
    if tasks.len() == 1 {
        return Ok(tasks.remove(0));
    }

    if let (None, Some(first)) = (id, tasks.first()) {
        let message = format!("{source} holds {} tasks", tasks.len());
        return Err(bad_input(message, format!("choose one, as in --id {}", id_of(first))));
    }
    Err(bad_input(format!("{source} has no task {}", id.unwrap_or_default()), "check --id"))
}

#[derive(Args)]
pub(super) struct OneTask {
    /// A file with one task, or a set of tasks from which --id picks one
    #[arg(value_name = "TASK")]
    pub(super) source: String,
    /// The id of the task to pick from a set
    #[arg(long)]
    id: Option<String>,
}

impl OneTask {
    /// Loads the task as a puzzle, whose answers may be missing.
    pub(super) fn load(&self) -> Result<Problem> {
        let tasks = host::catalog()?.problems(&self.source)?;
        pick_task(tasks, |task| &task.id, &self.source, self.id.as_deref())
    }

    /// Loads the task as a puzzle, a game or a row, depending on `kind`.
    pub(super) fn load_of_kind(&self, kind: EnvKind) -> Result<Arc<dyn Task>> {
        let reading = TaskReading { catalog: &host::catalog()?, needs_answers: false };
        let tasks = kind.read(&TaskSource::from(self.source.as_str()), reading)?;
        pick_task(tasks, |task| task.id(), &self.source, self.id.as_deref())
    }
}
