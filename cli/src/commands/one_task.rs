//! Picks the one task that `grade`, `solve` and `puzzles show` work on.

use std::sync::Arc;

use anyhow::Result;
use arc_data::files::bad_input;
use arc_data::puzzles::Problem;
use arc_envs::{EnvKind, Task, TaskReading, TaskSource};
use clap::Args;

use crate::python::host;

/// The task of `source` with that id, or its only one.
pub(super) fn pick<T>(
    mut tasks: Vec<T>,
    id_of: fn(&T) -> &str,
    source: &str,
    id: Option<&str>,
) -> Result<T> {
    tasks.retain(|task| id.is_none_or(|id| id == id_of(task)));
    <[T; 1]>::try_from(tasks).map(|[task]| task).map_err(|tasks| match (id, tasks.first()) {
        (None, Some(first)) => bad_input(
            format!("{source} holds {} tasks", tasks.len()),
            format!("choose one, as in --id {}", id_of(first)),
        ),
        _ => bad_input(format!("{source} has no task {}", id.unwrap_or_default()), "check --id"),
    })
}

/// A task that may come without answers.
#[derive(Args)]
pub(super) struct OneTask {
    /// A task file, or any set of tasks together with --id
    #[arg(value_name = "TASK")]
    pub(super) source: String,
    /// The task to take from a set
    #[arg(long)]
    id: Option<String>,
}

impl OneTask {
    pub(super) fn load(&self) -> Result<Problem> {
        let tasks = host::catalog()?.problems(&self.source)?;
        pick(tasks, |task| &task.id, &self.source, self.id.as_deref())
    }

    pub(super) fn load_of_kind(&self, kind: EnvKind) -> Result<Arc<dyn Task>> {
        let reading = TaskReading { catalog: &host::catalog()?, needs_answers: false };
        let tasks = kind.read(&TaskSource::from(self.source.as_str()), reading)?;
        pick(tasks, |task| task.id(), &self.source, self.id.as_deref())
    }
}
