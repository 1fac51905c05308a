use std::io::Write;
use std::path::Path;

use anyhow::Result;
use arc_files::{AtomicFile, Fingerprint};
use serde::Serialize;
use serde_json::json;

use crate::grid::Grid;

/// The version of the JSON Lines that [`write_tasks`] writes.
pub(crate) const FORMAT_VERSION: u64 = 1;

/// An input with its output.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Pair {
    /// The grid before the rule is applied.
    pub input: Grid,
    /// The grid after.
    pub output: Grid,
}

/// All that a solver may see. It has no id either, as an id can name the rule.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Puzzle {
    /// The examples.
    pub train: Vec<Pair>,
    /// The grids whose outputs are asked for.
    pub test_inputs: Vec<Grid>,
}

/// A puzzle with its id and its answers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Task {
    /// Unique within a set of tasks.
    pub id: String,
    /// The visible part.
    pub puzzle: Puzzle,
    /// The hidden output of each test input.
    pub answers: Vec<Grid>,
}

impl Task {
    /// The test inputs with their answers.
    pub fn test_pairs(&self) -> impl Iterator<Item = Pair> {
        let pairs = self.puzzle.test_inputs.iter().zip(&self.answers);
        pairs.map(|(input, output)| Pair { input: input.clone(), output: output.clone() })
    }

    fn to_json(&self) -> serde_json::Value {
        let test: Vec<Pair> = self.test_pairs().collect();
        json!({"id": self.id, "train": self.puzzle.train, "test": test})
    }
}

/// Identifies a set of tasks by ids and grids, whatever their order and the layout they came in.
pub fn fingerprint(tasks: &[Task]) -> String {
    let mut each: Vec<String> =
        tasks.iter().map(|task| Fingerprint::of([task.to_json().to_string()])).collect();
    each.sort();
    Fingerprint::of(each)
}

/// Writes JSON Lines: a task a line, in ARC's own layout with an `id` added.
pub fn write_tasks(path: &Path, tasks: &[Task]) -> Result<()> {
    let mut file = AtomicFile::create(path)?;
    for task in tasks {
        let mut record = task.to_json();
        record["format_version"] = FORMAT_VERSION.into();
        writeln!(file, "{record}")?;
    }
    file.commit()
}
