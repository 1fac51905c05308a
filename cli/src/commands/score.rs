use std::path::PathBuf;

use anyhow::Result;
use arc_data::puzzles::fingerprint;
use arc_rewards::Submission;
use clap::Args;
use serde_json::json;

use crate::python::host;
use crate::table::{facts, interval, percent};
use crate::terminal;

#[derive(Args)]
pub(super) struct Score {
    /// Kaggle's submission.json, or a folder with a file of attempts for each task
    submission: PathBuf,
    /// The tasks with their answers: a name such as arc-agi-2/evaluation, a folder or a file
    #[arg(long)]
    tasks: String,
    /// Print {"score": ..., "tasks": ..., ...}, with the score from 0 to 1
    #[arg(long)]
    json: bool,
}

impl Score {
    pub(super) fn run(&self) -> Result<()> {
        let submission = Submission::read(&self.submission)?;
        let tasks = host::catalog()?.tasks(&self.tasks)?;
        let (scored, fingerprint) = (submission.score(&tasks), fingerprint(&tasks));
        for (list, what) in [
            (&submission.flaws, "attempts are no grids, and count as wrong"),
            (&scored.missing, "tasks are missing, and count 0"),
            (&scored.unknown, "ids are not among the tasks"),
            (&scored.miscounted, "tasks have another number of test inputs than of entries"),
        ] {
            if let Some(first) = list.first() {
                terminal::warn(&format!("{} {what}; the first is {first}", list.len()));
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
