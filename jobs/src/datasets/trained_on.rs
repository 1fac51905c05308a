//! Compares tasks with those that an adapter was trained on.

use anyhow::Result;
use arc_data::puzzles::TaskIndex;
use arc_envs::{EnvTask, TrainedOn, TrainedTasks};

use crate::datasets::Datasets;

impl Datasets<'_> {
    pub(crate) fn trained_tasks(&self, tasks: &[EnvTask]) -> Result<TrainedTasks> {
        let rows = self.prompt_index(tasks.iter().filter(|task| task.puzzle().is_none()))?;
        Ok(TrainedTasks {
            puzzles: tasks.iter().filter_map(|task| task.puzzle()).cloned().collect(),
            row_keys: tasks.iter().filter_map(|task| task.overlap_key()).collect(),
            prompts: rows.telling_prompts().flatten().cloned().collect(),
        })
    }

    /// For each task, whether it overlaps what was trained on.
    pub(crate) fn seen(&self, trained: &TrainedOn, tasks: &[EnvTask]) -> Result<Vec<bool>> {
        let mut puzzles = TaskIndex::default();
        trained.puzzles.iter().for_each(|keys| puzzles.add_keys(keys));
        let prompts = self.prompt_index(tasks)?;
        let is_seen = |(task, mut prompts): (&EnvTask, Vec<&String>)| {
            prompts.retain(|prompt| trained.prompts.contains(*prompt));
            !prompts.is_empty()
                || task.puzzle().is_some_and(|puzzle| puzzles.each_overlap(puzzle).next().is_some())
                || task.overlap_key().is_some_and(|key| trained.rows.contains(&key))
        };
        Ok(tasks.iter().zip(prompts.telling_prompts()).map(is_seen).collect())
    }
}
