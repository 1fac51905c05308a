//! `arc-train score`

use std::path::PathBuf;

use anyhow::Result;
use arc_data::puzzles::fingerprint;
use arc_rewards::Submission;
use clap::Args;
use serde_json::json;

use crate::figures::{interval, percent};
use crate::python::host;
use crate::table::facts;
use crate::terminal;

#[derive(Args)]
pub(super) struct ScoreArgs {
    /// A submission.json in Kaggle's format, or a folder with one file of attempts for each task
    submission: PathBuf,
    /// The tasks with their answers: a dataset such as arc-agi-2/evaluation, a folder or a file
    #[arg(long)]
    tasks: String,
    /// Print the result as JSON, with the score from 0 to 1: {"score": ..., "tasks": ..., ...}
    #[arg(long)]
    json: bool,
}

impl ScoreArgs {
    pub(super) fn run(&self) -> Result<()> {
        let submission = Submission::read(&self.submission)?;
        let tasks = host::catalog()?.tasks(&self.tasks)?;
        let scored = submission.score(&tasks);
        let fingerprint = fingerprint(&tasks);

        let problems = [
            (&submission.flaws, "attempts are not grids, and count as wrong"),
            (&scored.missing, "tasks are missing, and count 0"),
            (&scored.unknown, "ids are not among the tasks"),
            (&scored.miscounted, "tasks do not have one entry for each test input"),
        ];
        for (cases, problem) in problems {
            if let Some(first) = cases.first() {
                terminal::warn(&format!("{} {problem}; the first is {first}", cases.len()));
            }
        }

        if self.json {
            let mut report = json!(scored);
            report["fingerprint"] = fingerprint.into();
            return terminal::print_json(&report);
        }
        terminal::print(&facts(&[
            ("score", percent(scored.score)),
            ("95% interval", interval(scored.score_interval)),
            ("solved", format!("{} of {} tasks", scored.solved, scored.tasks)),
            ("fingerprint", fingerprint),
        ]))
    }
}
