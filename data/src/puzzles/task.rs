//! The types for an ARC task, its fingerprint, and the JSON that tasks are written as.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use serde::Serialize;
use serde_json::{Value, json};

use crate::files::{AtomicFile, Fingerprint};
use crate::puzzles::grid::Grid;

/// The version of the JSON Lines that [`write_tasks`] writes.
pub(crate) const FORMAT_VERSION: u64 = 1;

/// One example of a task's rule: an input, and the output that the rule gives.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Pair {
    pub input: Grid,
    pub output: Grid,
}

/// All that a solver may see. The id is left out like the answers, because an id can name the rule.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Puzzle {
    pub train: Vec<Pair>,
    pub test_inputs: Vec<Grid>,
}

/// A puzzle with its id and its answers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PuzzleTask {
    /// Unique within a set of tasks.
    pub id: String,
    pub puzzle: Puzzle,
    /// The hidden output of each test input.
    pub answers: Vec<Grid>,
}

/// A task whose answers may be withheld, as they are in a competition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// Unique within a set of tasks.
    pub id: String,
    pub puzzle: Puzzle,
    /// The output of each test input, if the outputs are known.
    pub answers: Option<Vec<Grid>>,
}

impl From<&PuzzleTask> for Problem {
    fn from(task: &PuzzleTask) -> Self {
        let PuzzleTask { id, puzzle, answers } = task.clone();
        Self { id, puzzle, answers: Some(answers) }
    }
}

// Lets `fingerprint` and `write_tasks` take borrowed problems as well as borrowed tasks.
impl From<&Problem> for Problem {
    fn from(task: &Problem) -> Self {
        task.clone()
    }
}

impl Problem {
    /// The task in ARC's own JSON layout, with an `id` added.
    pub fn to_json(&self) -> Value {
        let mut test: Vec<Value> =
            self.puzzle.test_inputs.iter().map(|input| json!({"input": input})).collect();
        for (pair, output) in test.iter_mut().zip(self.answers.iter().flatten()) {
            pair["output"] = json!(output);
        }
        json!({"id": self.id, "train": self.puzzle.train, "test": test})
    }
}

/// Identifies a set of tasks by their ids and grids. Neither the order of the tasks nor the layout
/// of their files affects the result.
pub fn fingerprint(tasks: impl IntoIterator<Item = impl Into<Problem>>) -> String {
    let mut fingerprints = Vec::new();
    for task in tasks {
        let json = task.into().to_json().to_string();
        fingerprints.push(Fingerprint::of([json]));
    }

    fingerprints.sort();
    Fingerprint::of(fingerprints)
}

/// Writes tasks as JSON Lines. Each line is [`Problem::to_json`] with a `format_version` added.
pub fn write_tasks(path: &Path, tasks: impl IntoIterator<Item = impl Into<Problem>>) -> Result<()> {
    let mut file = AtomicFile::create(path)?;
    for task in tasks {
        let mut record = task.into().to_json();
        record["format_version"] = FORMAT_VERSION.into();
        writeln!(file, "{record}")?;
    }
    file.commit()
}
