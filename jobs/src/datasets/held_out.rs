//! RL's validation set: the share `rl.validation` of `rl.tasks`, used to choose among checkpoints.
//!
//! No stage may train on these tasks. `distill` and `sft` run before RL has picked them, so they leave
//! out the *reserved* tasks, which are the tasks that RL is expected to pick.

use std::collections::HashSet;

use anyhow::Result;
use arc_data::files::bad_input;
use arc_envs::{EnvTask, TrainedOn};
use arc_rollout::episode_seed;

use super::tasks::{Datasets, Listed};

impl Datasets<'_> {
    /// The tasks that RL is expected to hold out.
    pub(crate) fn reserved_tasks(&self) -> Result<Vec<EnvTask>> {
        if self.config.rl.validation == 0.0 {
            return Ok(Vec::new());
        }
        let tasks = self.rl_tasks();
        let mut reserved = self.candidates(&tasks)?;
        reserved.truncate(self.held_out_count(tasks.len()));
        Ok(reserved)
    }

    /// The tasks of `rl.tasks` that have these ids.
    pub(crate) fn reserved_tasks_named(&self, ids: &HashSet<String>) -> Vec<EnvTask> {
        if ids.is_empty() {
            return Vec::new();
        }
        let tasks = self.rl_tasks().into_iter().map(|(_, task)| task);
        tasks.filter(|task| ids.contains(task.id())).collect()
    }

    /// Removes the tasks that overlap [`Datasets::reserved_tasks`].
    pub(crate) fn leave_out_reserved(&self, tasks: &mut Vec<Listed>) -> Result<()> {
        let reserved = self.reserved_tasks()?;
        if reserved.is_empty() {
            return Ok(());
        }
        let count = self.remove_overlapping(tasks, &reserved)?;
        if count > 0 {
            let note = format!("{count} tasks are left out, as `rl.validation` holds them out");
            self.progress.note(note);
        }
        Ok(())
    }

    /// Removes the validation set from `tasks`, and returns it. No task in the validation set overlaps
    /// `eval.tasks`, a task that the starting adapter was `trained` on, or a task that is left.
    pub(crate) fn hold_out(
        &self,
        tasks: &mut Vec<Listed>,
        trained: &TrainedOn,
    ) -> Result<Vec<EnvTask>> {
        let count = self.held_out_count(tasks.len());
        if count == 0 {
            return Ok(Vec::new());
        }
        let held_out = self.pick_unseen(tasks, trained, count)?;

        let held_out_ids: HashSet<_> = held_out.iter().map(|task| task.id()).collect();
        tasks.retain(|(_, task)| !held_out_ids.contains(task.id()));
        let copies = self.remove_overlapping(tasks, &held_out)?;

        if held_out.is_empty() {
            let message = "`rl.validation` finds no task to hold out, as all overlap `eval.tasks`";
            return Err(bad_input(message, "set it to 0"));
        }
        if tasks.is_empty() {
            let message = "`rl.validation` leaves no task to train on";
            return Err(bad_input(message, "lower it, or add to `rl.tasks`"));
        }

        let mut note = format!("{} tasks are held out", held_out.len());
        if copies > 0 {
            note += &format!(", {copies} that overlap those are left out");
        }
        self.progress.note(format!("{note}, and {} train", tasks.len()));
        Ok(held_out)
    }

    /// Up to `count` candidates that the starting adapter was not `trained` on.
    fn pick_unseen(
        &self,
        tasks: &[Listed],
        trained: &TrainedOn,
        count: usize,
    ) -> Result<Vec<EnvTask>> {
        let candidates = self.candidates(tasks)?;
        let seen = self.seen(trained, &candidates)?;
        let unseen = candidates.into_iter().zip(&seen).filter(|(_, is_seen)| !**is_seen);
        let picked: Vec<EnvTask> = unseen.map(|(task, _)| task).take(count).collect();

        // Half of `count` is enough, as some reserved tasks may have turned out too long to play.
        if seen.contains(&true) && 2 * picked.len() < count {
            let message = format!(
                "`rl.validation` asks for {count} tasks, and the starting adapter was trained on all \
                 but {} of `rl.tasks`",
                picked.len()
            );
            let hint = "add new tasks, lower it, or train a new cold start with it set";
            return Err(bad_input(message, hint));
        }
        Ok(picked)
    }

    /// Removes the tasks that overlap one of `others`, and returns their number.
    fn remove_overlapping(&self, tasks: &mut Vec<Listed>, others: &[EnvTask]) -> Result<usize> {
        let overlaps = self.overlaps(tasks, others)?;
        tasks.retain(|(_, task)| !overlaps.contains_key(task.id()));
        Ok(overlaps.len())
    }

    /// A list that cannot be read counts as empty here: the `rl` command reports the error.
    fn rl_tasks(&self) -> Vec<Listed> {
        self.load_tasks(self.config.tasks_of("rl")).unwrap_or_default()
    }

    pub(crate) fn held_out_count(&self, task_count: usize) -> usize {
        (self.config.rl.validation * task_count as f64).ceil() as usize
    }

    /// The tasks that do not overlap `eval.tasks`, in the order in which they are held out. The order
    /// depends on their ids alone, so runs with different seeds hold out the same tasks.
    fn candidates(&self, listed: &[Listed]) -> Result<Vec<EnvTask>> {
        let leaks = self.overlaps(listed, &self.eval_tasks()?)?;
        let tasks = listed.iter().map(|(_, task)| task);
        let mut candidates: Vec<EnvTask> =
            tasks.filter(|task| !leaks.contains_key(task.id())).cloned().collect();
        candidates.sort_by_cached_key(|task| episode_seed(task.id(), &[]));
        Ok(candidates)
    }
}
