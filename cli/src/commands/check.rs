//! `arc-train puzzles check`

use std::collections::HashSet;

use anyhow::Result;
use arc_data::puzzles::{Problem, TaskIndex, fingerprint};
use clap::Args;
use serde::Serialize;
use serde_json::json;

use crate::figures::share;
use crate::python::host;
use crate::table::{facts, table};
use crate::terminal;

/// Without this cap, the list would grow with the square of the number of tasks that share a pair.
const MAX_OVERLAPS_PER_TASK: usize = 10;

#[derive(Args)]
pub(super) struct CheckArgs {
    /// The tasks to check: a dataset such as arc-agi-2/training, a folder or a file
    tasks: String,
    /// Look for overlaps with this other set of tasks [default: within the checked set]
    #[arg(long, value_name = "TASKS")]
    against: Option<String>,
    /// Print the result as JSON: {"tasks": ..., "test_outputs": ..., "overlaps": [{"id": ...,
    /// "other": ...}], ...}
    #[arg(long)]
    json: bool,
}

/// The field names are keys of the JSON output.
#[derive(Serialize)]
struct OverlapRow<'a> {
    id: &'a str,
    other: String,
    shared_pairs: usize,
}

impl CheckArgs {
    pub(super) fn run(&self) -> Result<()> {
        let catalog = host::catalog()?;
        let tasks = catalog.problems(&self.tasks)?;
        let against = self.against.as_ref().map(|source| catalog.problems(source)).transpose()?;

        let overlaps = find_overlaps(&tasks, against.as_deref());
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

        if !overlaps.is_empty() {
            terminal::print(&(draw_overlaps(&overlaps) + "\n"))?;
        }
        let overlapping_ids: HashSet<&str> = overlaps.iter().map(|overlap| overlap.id).collect();
        terminal::print(&facts(&[
            ("tasks", tasks.len().to_string()),
            ("test outputs", test_outputs.to_string()),
            ("tasks without answers", without_answers.to_string()),
            ("fingerprint", fingerprint(&tasks)),
            ("tasks that overlap", share(overlapping_ids.len(), tasks.len())),
        ]))
    }
}

/// Compares each task with the set `against`, or without that set with the tasks before it.
fn find_overlaps<'a>(tasks: &'a [Problem], against: Option<&[Problem]>) -> Vec<OverlapRow<'a>> {
    let mut index = TaskIndex::of(against.into_iter().flatten());
    let mut rows = Vec::new();
    for task in tasks {
        for overlap in index.each_overlap(task).take(MAX_OVERLAPS_PER_TASK) {
            let other = overlap.id.to_owned();
            rows.push(OverlapRow { id: &task.id, other, shared_pairs: overlap.shared_pairs });
        }
        if against.is_none() {
            index.add(task);
        }
    }
    rows
}

fn draw_overlaps(overlaps: &[OverlapRow]) -> String {
    let rows: Vec<Vec<String>> = overlaps
        .iter()
        .map(|row| vec![row.id.to_owned(), row.other.clone(), row.shared_pairs.to_string()])
        .collect();
    table(&["task", "overlaps", "shared pairs"], 2, &rows)
}
