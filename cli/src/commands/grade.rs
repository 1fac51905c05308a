//! `arc-train grade`

use std::path::PathBuf;

use anyhow::Result;
use arc_data::files::read_text;
use arc_data::puzzles::{Catalog, PuzzleTask};
use arc_rewards::{Attempt, extract_program};
use clap::Args;

use super::config_args::OptionalConfig;
use super::one_task::pick_task;
use crate::python::{host, reports};
use crate::table::{Fact, facts};
use crate::terminal;

#[derive(Args)]
pub(super) struct GradeArgs {
    /// A Python file that defines `transform(grid)`, or a model's answer that has such a program in a
    /// code block
    program: PathBuf,
    /// A file with one task, or a file, folder or named dataset from which --id picks one
    #[arg(long, value_name = "FILE")]
    task: String,
    /// The id of the task to pick from a set
    #[arg(long)]
    id: Option<String>,
    #[command(flatten)]
    config: OptionalConfig,
    /// Print the result as JSON: {"reward": ..., "train_fit": ..., "error": ..., "predictions": [...]}
    #[arg(long)]
    json: bool,
}

impl GradeArgs {
    pub(super) fn run(&self) -> Result<()> {
        let program = self.load_program()?;
        let task = self.load_task()?;
        let config = self.config.load()?;

        // The task's files hold the answers, so the program must not be able to read them.
        let hidden_paths = Catalog::paths(&self.task);
        let sandbox = host::sandbox(config.as_ref(), &hidden_paths)?;
        let attempt = Attempt::of_program(&sandbox, &program, &task.puzzle)?;

        if self.json {
            return terminal::print_json(&reports::graded(&attempt, &task));
        }
        let reward = attempt.reward(&task.answers);
        terminal::print(&facts(&attempt_facts(&attempt, Some(reward))))
    }

    fn load_program(&self) -> Result<String> {
        let text = read_text(&self.program)?;

        // A code block inside a Python file belongs to a string, and is not the program. But a file
        // that opens with a code block is a model's answer, whatever its extension.
        let is_python = self.program.extension().is_some_and(|extension| extension == "py");
        if is_python && !text.trim_start().starts_with("```") {
            return Ok(text);
        }
        Ok(extract_program(&text).unwrap_or(text))
    }

    fn load_task(&self) -> Result<PuzzleTask> {
        let tasks = host::catalog()?.tasks(&self.task)?;
        pick_task(tasks, |task| &task.id, &self.task, self.id.as_deref())
    }
}

pub(super) fn attempt_facts(attempt: &Attempt, reward: Option<f64>) -> Vec<Fact<'static>> {
    let mut lines = Vec::new();
    if let Some(reward) = reward {
        lines.push(("reward", reward.to_string()));
    }
    let fits = if attempt.train_fit { "yes" } else { "no" };
    lines.push(("fits the training pairs", fits.to_owned()));
    if let Some(error) = &attempt.error {
        lines.push(("error", error.clone()));
    }
    lines
}
