use std::io::Write;
use std::path::Path;

use anyhow::Result;
use serde::Serialize;
use serde_json::{Value, json};

use crate::files::{AtomicFile, Fingerprint};
use crate::puzzles::grid::Grid;

/// The version of the JSON Lines that [`write_tasks`] writes.
pub(crate) const FORMAT_VERSION: u64 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Pair {
    pub input: Grid,
    pub output: Grid,
}

/// All that a solver may see. It has no id either, as an id can name the rule.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Puzzle {
    pub train: Vec<Pair>,
    pub test_inputs: Vec<Grid>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Task {
    /// Unique within a set of tasks.
    pub id: String,
    pub puzzle: Puzzle,
    /// The hidden output of each test input.
    pub answers: Vec<Grid>,
}

/// A task whose answers may be withheld, as those of a competition are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// Unique within a set of tasks.
    pub id: String,
    pub puzzle: Puzzle,
    /// The output of each test input, if they are known.
    pub answers: Option<Vec<Grid>>,
}

impl From<&Task> for Problem {
    fn from(task: &Task) -> Self {
        let Task { id, puzzle, answers } = task.clone();
        Self { id, puzzle, answers: Some(answers) }
    }
}

impl From<&Problem> for Problem {
    fn from(task: &Problem) -> Self {
        task.clone()
    }
}

impl Problem {
    /// In ARC's own layout, with an `id` added.
    pub fn to_json(&self) -> Value {
        let mut test: Vec<Value> =
            self.puzzle.test_inputs.iter().map(|input| json!({"input": input})).collect();
        for (pair, output) in test.iter_mut().zip(self.answers.iter().flatten()) {
            pair["output"] = json!(output);
        }
        json!({"id": self.id, "train": self.puzzle.train, "test": test})
    }
}

/// Identifies a set of tasks by ids and grids, whatever their order and the layout they came in.
pub fn fingerprint(tasks: impl IntoIterator<Item = impl Into<Problem>>) -> String {
    let each = tasks.into_iter().map(|task| Fingerprint::of([task.into().to_json().to_string()]));
    let mut each: Vec<String> = each.collect();
    each.sort();
    Fingerprint::of(each)
}

/// Writes JSON Lines: a task a line, in ARC's own layout with an `id` added.
pub fn write_tasks(path: &Path, tasks: impl IntoIterator<Item = impl Into<Problem>>) -> Result<()> {
    let mut file = AtomicFile::create(path)?;
    for task in tasks {
        let mut record = task.into().to_json();
        record["format_version"] = FORMAT_VERSION.into();
        writeln!(file, "{record}")?;
    }
    file.commit()
}
