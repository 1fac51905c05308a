use std::path::PathBuf;

use anyhow::Result;
use arc_files::{bad_input, read_text};
use arc_puzzles::{Catalog, Task};
use arc_rewards::{Attempt, extract_program};
use clap::Args;
use serde_json::json;

use super::OptionalConfig;
use crate::table::facts;
use crate::{host, terminal};

#[derive(Args)]
pub(super) struct Grade {
    /// A Python file that defines `transform(grid)`, or an answer with such a code block
    program: PathBuf,
    /// A task file, or any set of tasks together with --id
    #[arg(long, value_name = "FILE")]
    task: String,
    /// The task to take from a set
    #[arg(long)]
    id: Option<String>,
    #[command(flatten)]
    config: OptionalConfig,
    /// Print {"reward": ..., "train_fit": ..., "error": ..., "predictions": [...]}
    #[arg(long)]
    json: bool,
}

impl Grade {
    pub(super) fn run(&self) -> Result<()> {
        let (text, task) = (read_text(&self.program)?, self.load_task()?);
        // A code block in a Python file is part of some string.
        let is_python = self.program.extension().is_some_and(|ending| ending == "py");
        let is_answer = !is_python || text.trim_start().starts_with("```");
        let program = extract_program(&text).filter(|_| is_answer).unwrap_or(text);
        let sandbox = host::sandbox(self.config.load()?.as_ref(), &Catalog::paths(&self.task))?;
        let attempt = Attempt::of_program(&sandbox, &program, &task.puzzle)?;
        let (reward, Attempt { train_fit, error, predictions }) =
            (attempt.reward(&task.answers), attempt);
        if self.json {
            return terminal::print_json(&json!({
                "reward": reward,
                "train_fit": train_fit,
                "error": error,
                "predictions": predictions,
            }));
        }
        let fits = if train_fit { "yes" } else { "no" };
        let mut lines =
            vec![("reward", reward.to_string()), ("fits the training pairs", fits.to_owned())];
        lines.extend(error.map(|error| ("error", error)));
        terminal::print(&facts(&lines))
    }

    fn load_task(&self) -> Result<Task> {
        let mut tasks = host::catalog()?.tasks(&self.task)?;
        tasks.retain(|task| self.id.as_ref().is_none_or(|id| *id == task.id));
        <[Task; 1]>::try_from(tasks).map(|[task]| task).map_err(|tasks| match &self.id {
            Some(id) => bad_input(format!("{} has no task {id}", self.task), "check --id"),
            None => bad_input(
                format!("{} holds {} tasks", self.task, tasks.len()),
                "choose one with --id",
            ),
        })
    }
}
