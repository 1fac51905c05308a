use std::collections::HashSet;

use anyhow::Result;
use arc_data::puzzles::{TaskIndex, fingerprint};
use clap::Args;
use serde::Serialize;
use serde_json::json;

use crate::python::host;
use crate::table::{facts, share, table};
use crate::terminal;

/// For each task. Otherwise the list would grow with the square of the tasks that share a pair.
const MOST_LISTED: usize = 10;

#[derive(Args)]
pub(super) struct Check {
    /// A name such as arc-agi-2/training, a folder or a file
    tasks: String,
    /// Look for overlaps with these tasks [default: among the tasks themselves]
    #[arg(long, value_name = "TASKS")]
    against: Option<String>,
    /// Print {"tasks": ..., "test_outputs": ..., "overlaps": [{"id": ..., "other": ...}], ...}
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Found<'a> {
    id: &'a str,
    other: String,
    shared_pairs: usize,
}

impl Check {
    pub(super) fn run(&self) -> Result<()> {
        let catalog = host::catalog()?;
        let tasks = catalog.problems(&self.tasks)?;
        let against = self.against.as_ref().map(|source| catalog.problems(source)).transpose()?;
        let mut index = TaskIndex::of(against.iter().flatten());
        let mut overlaps = Vec::new();
        for task in &tasks {
            overlaps.extend(index.each_overlap(task).take(MOST_LISTED).map(|overlap| Found {
                id: &task.id,
                other: overlap.id.to_owned(),
                shared_pairs: overlap.shared_pairs,
            }));
            if against.is_none() {
                index.add(task);
            }
        }
        let test_outputs: usize = tasks.iter().map(|task| task.puzzle.test_inputs.len()).sum();
        let without_answers = tasks.iter().filter(|task| task.answers.is_none()).count();
        if self.json {
            return terminal::print_json(&json!({
                "tasks": tasks.len(),
                "test_outputs": test_outputs,
                "without_answers": without_answers,
                "fingerprint": fingerprint(&tasks),
                "overlaps": overlaps,
            }));
        }
        let row = |found: &Found| {
            vec![found.id.to_owned(), found.other.clone(), found.shared_pairs.to_string()]
        };
        if !overlaps.is_empty() {
            let rows: Vec<_> = overlaps.iter().map(row).collect();
            terminal::print(&(table(&["task", "overlaps", "shared pairs"], 2, &rows) + "\n"))?;
        }
        let overlapping: HashSet<&str> = overlaps.iter().map(|found| found.id).collect();
        terminal::print(&facts(&[
            ("tasks", tasks.len().to_string()),
            ("test outputs", test_outputs.to_string()),
            ("tasks without answers", without_answers.to_string()),
            ("fingerprint", fingerprint(&tasks)),
            ("tasks that overlap", share(overlapping.len(), tasks.len())),
        ]))
    }
}
