//! What a stage trains on, and what an adapter remembers of that.

use std::collections::BTreeSet;

use arc_data::puzzles::{Problem, TaskIndex};
use serde::{Deserialize, Serialize};

/// A stage's tasks, as far as they are known.
#[derive(Clone, Default)]
pub struct TrainedTasks {
    pub puzzles: Vec<Problem>,
    pub row_keys: BTreeSet<String>,
    /// The keys of the prompts of rows, and of traces whose task is not known.
    pub prompts: BTreeSet<String>,
}

/// Keys that tell whether a task was trained on, and hold nothing of the task itself.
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
