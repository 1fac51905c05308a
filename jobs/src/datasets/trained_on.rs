//! Records which tasks a stage trains on, and checks tasks against an adapter's stored record.

use anyhow::Result;
use arc_data::puzzles::TaskIndex;
use arc_envs::{EnvTask, TrainedOn, TrainedTasks};

use super::tasks::Datasets;

impl Datasets<'_> {
    /// What an adapter must record of `tasks`, for [`Datasets::seen`] to recognise them later.
    pub(crate) fn trained_tasks(&self, tasks: &[EnvTask]) -> Result<TrainedTasks> {
        let rows = self.prompt_index(tasks.iter().filter(|task| task.puzzle().is_none()))?;
        Ok(TrainedTasks {
            puzzles: tasks.iter().filter_map(|task| task.puzzle()).cloned().collect(),
            row_keys: tasks.iter().filter_map(|task| task.overlap_key()).collect(),
            prompts: rows.telling_prompts().flatten().cloned().collect(),
        })
    }

    /// For each task, whether it overlaps a task that an adapter was `trained` on.
    pub(crate) fn seen(&self, trained: &TrainedOn, tasks: &[EnvTask]) -> Result<Vec<bool>> {
        let mut trained_puzzles = TaskIndex::default();
        for keys in &trained.puzzles {
            trained_puzzles.add_keys(keys);
        }
        let has_seen_grids = |task: &EnvTask| {
            task.puzzle()
                .is_some_and(|puzzle| trained_puzzles.each_overlap(puzzle).next().is_some())
        };
        let has_seen_key =
            |task: &EnvTask| task.overlap_key().is_some_and(|key| trained.rows.contains(&key));

        let prompt_index = self.prompt_index(tasks)?;
        let mut seen = Vec::new();
        for (task, prompts) in tasks.iter().zip(prompt_index.telling_prompts()) {
            let has_seen_prompt = prompts.iter().any(|prompt| trained.prompts.contains(*prompt));
            seen.push(has_seen_prompt || has_seen_grids(task) || has_seen_key(task));
        }
        Ok(seen)
    }
}
