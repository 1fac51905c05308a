//! What a stage trains on, and what an adapter remembers of that.

use std::collections::BTreeSet;

use anyhow::Result;
use arc_envs::{Content, EnvTask};
use arc_puzzles::{Problem, TaskIndex};
use serde::{Deserialize, Serialize};

use crate::datasets::Datasets;

/// A stage's tasks, as far as they are known.
#[derive(Clone, Default)]
pub struct TrainedTasks {
    pub puzzles: Vec<Problem>,
    pub row_keys: BTreeSet<String>,
    /// The keys of the prompts of rows, and of traces whose task is not known.
    pub(crate) prompts: BTreeSet<String>,
}

/// Keys that tell whether a task was trained on, and hold nothing of the task itself.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TrainedOn {
    puzzles: BTreeSet<String>,
    pub rows: BTreeSet<String>,
    prompts: BTreeSet<String>,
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

impl Datasets<'_> {
    pub fn trained_tasks(&self, tasks: &[EnvTask]) -> Result<TrainedTasks> {
        let rows = self.prompt_index(tasks.iter().filter(|task| task.row().is_some()))?;
        Ok(TrainedTasks {
            puzzles: tasks.iter().filter_map(EnvTask::puzzle).cloned().collect(),
            row_keys: tasks.iter().filter_map(|task| Some(task.row()?.key())).collect(),
            prompts: rows.telling_prompts().flatten().cloned().collect(),
        })
    }

    /// For each task, whether it overlaps what was trained on.
    pub fn seen(&self, trained: &TrainedOn, tasks: &[EnvTask]) -> Result<Vec<bool>> {
        let mut puzzles = TaskIndex::default();
        trained.puzzles.iter().for_each(|keys| puzzles.add_keys(keys));
        let prompts = self.prompt_index(tasks)?;
        let is_seen = |(task, mut prompts): (&EnvTask, Vec<&String>)| {
            prompts.retain(|prompt| trained.prompts.contains(*prompt));
            !prompts.is_empty()
                || match &task.content {
                    Content::Puzzle(puzzle) => puzzles.each_overlap(puzzle).next().is_some(),
                    Content::Row(row) => trained.rows.contains(&row.key()),
                }
        };
        Ok(tasks.iter().zip(prompts.telling_prompts()).map(is_seen).collect())
    }
}
