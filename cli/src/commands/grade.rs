use std::path::PathBuf;

use anyhow::Result;
use arc_data::files::read_text;
use arc_data::puzzles::{Catalog, Task};
use arc_rewards::{Attempt, extract_program};
use clap::Args;

use super::one_task::pick;
use super::options::OptionalConfig;
use crate::python::{host, reports};
use crate::table::facts;
use crate::terminal;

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
        if self.json {
            return terminal::print_json(&reports::graded(&attempt, &task));
        }
        let reward = Some(attempt.reward(&task.answers));
        terminal::print(&facts(&verdict(&attempt, reward)))
    }

    fn load_task(&self) -> Result<Task> {
        let tasks = host::catalog()?.tasks(&self.task)?;
        pick(tasks, |task| &task.id, &self.task, self.id.as_deref())
    }
}

pub(super) fn verdict(attempt: &Attempt, reward: Option<f64>) -> Vec<(&'static str, String)> {
    let fits = if attempt.train_fit { "yes" } else { "no" };
    let mut lines = Vec::from_iter(reward.map(|reward| ("reward", reward.to_string())));
    lines.push(("fits the training pairs", fits.to_owned()));
    lines.extend(attempt.error.clone().map(|error| ("error", error)));
    lines
}
