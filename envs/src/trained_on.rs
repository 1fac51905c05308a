//! The tasks that a stage trains on, and the keys by which an adapter remembers them. A later
//! evaluation uses the keys to find tasks that have leaked into training.

use std::collections::BTreeSet;

use arc_data::puzzles::{Problem, TaskIndex};
use serde::{Deserialize, Serialize};

/// The tasks that a stage trains on, as far as they are known.
#[derive(Clone, Default)]
pub struct TrainedTasks {
    pub puzzles: Vec<Problem>,
    /// The [`crate::Task::overlap_key`] of each task that is not a puzzle.
    pub row_keys: BTreeSet<String>,
    /// The [`crate::prompt_key`] of each row, and of each trace whose task is not known.
    pub prompts: BTreeSet<String>,
}

/// Hashes that tell whether a task was trained on. They reveal nothing of the task's content.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TrainedOn {
    pub puzzles: BTreeSet<String>,
    pub rows: BTreeSet<String>,
    pub prompts: BTreeSet<String>,
}

impl TrainedOn {
    pub fn add(&mut self, tasks: &TrainedTasks) {
        self.add_puzzles(&tasks.puzzles);
        self.rows.extend(tasks.row_keys.iter().cloned());
        self.prompts.extend(tasks.prompts.iter().cloned());
    }

    pub fn add_puzzles(&mut self, puzzles: &[Problem]) {
        self.puzzles.extend(puzzles.iter().map(TaskIndex::keys_of));
    }
}
