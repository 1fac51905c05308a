//! Compares tasks with those that an adapter was trained on.

use anyhow::Result;
use arc_data::puzzles::TaskIndex;
use arc_envs::{Content, EnvTask, TrainedOn, TrainedTasks};

use crate::setup::datasets::Datasets;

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
