//! Sets some of RL's tasks aside, to choose among its checkpoints. No stage trains on them.

use arc_envs::TrainedOn;
use std::collections::HashSet;

use anyhow::Result;
use arc_data::files::bad_input;
use arc_envs::EnvTask;
use arc_rollout::episode_seed;

use crate::datasets::{Datasets, Listed};

impl Datasets<'_> {
    /// The tasks that RL will hold out, for the stages before it to leave alone.
    pub(crate) fn reserved_tasks(&self) -> Result<Vec<EnvTask>> {
        if self.config.rl.validation == 0.0 {
            return Ok(Vec::new());
        }
        let tasks = self.rl_tasks();
        let mut reserved = self.candidates(&tasks)?;
        reserved.truncate(self.held_out_count(tasks.len()));
        Ok(reserved)
    }

    /// Those of RL's tasks that have these ids.
    pub(crate) fn reserved_tasks_named(&self, ids: &HashSet<String>) -> Vec<EnvTask> {
        let tasks = if ids.is_empty() { Vec::new() } else { self.rl_tasks() };
        tasks.into_iter().map(|(_, task)| task).filter(|task| ids.contains(task.id())).collect()
    }

    /// Takes out the tasks that overlap [`Datasets::reserved_tasks`].
    pub(crate) fn leave_out_reserved(&self, tasks: &mut Vec<Listed>) -> Result<()> {
        let reserved = self.reserved_tasks()?;
        if reserved.is_empty() {
            return Ok(());
        }
        let overlaps = self.overlaps(tasks, &reserved)?;
        tasks.retain(|(_, task)| !overlaps.contains_key(task.id()));
        if !overlaps.is_empty() {
            let count = overlaps.len();
            self.progress
                .note(format!("{count} tasks are left out, as `rl.validation` holds them out"));
        }
        Ok(())
    }

    /// Takes `rl.validation` of the tasks out. None overlaps `eval.tasks`, what the starting adapter
    /// was `trained` on, or any task that is left.
    pub(crate) fn hold_out(
        &self,
        tasks: &mut Vec<Listed>,
        trained: &TrainedOn,
    ) -> Result<Vec<EnvTask>> {
        let count = self.held_out_count(tasks.len());
        if count == 0 {
            return Ok(Vec::new());
        }
        let candidates = self.candidates(tasks)?;
        let seen = self.seen(trained, &candidates)?;
        let unseen = candidates.into_iter().zip(&seen).filter(|(_, is_seen)| !**is_seen);
        let held_out: Vec<EnvTask> = unseen.map(|(task, _)| task).take(count).collect();
        // A few of the reserved tasks may have turned out too long to play.
        if seen.contains(&true) && 2 * held_out.len() < count {
            let message = format!(
                "`rl.validation` asks for {count} tasks, and the starting adapter was trained on all \
                 but {} of `rl.tasks`",
                held_out.len()
            );
            let hint = "add new tasks, lower it, or train a new cold start with it set";
            return Err(bad_input(message, hint));
        }

        let ids: HashSet<_> = held_out.iter().map(|task| task.id()).collect();
        tasks.retain(|(_, task)| !ids.contains(task.id()));
        let copies = self.overlaps(tasks, &held_out)?;
        tasks.retain(|(_, task)| !copies.contains_key(task.id()));
        let (message, hint) = match (held_out.len(), tasks.len()) {
            (0, _) => ("finds no task to hold out, as all overlap `eval.tasks`", "set it to 0"),
            (_, 0) => ("leaves no task to train on", "lower it, or add to `rl.tasks`"),
            (held, left) => {
                let copies = match copies.len() {
                    0 => String::new(),
                    count => format!(", {count} that overlap those are left out"),
                };
                self.progress.note(format!("{held} tasks are held out{copies}, and {left} train"));
                return Ok(held_out);
            }
        };
        Err(bad_input(format!("`rl.validation` {message}"), hint))
    }

    /// A list that cannot be read is the concern of `rl`.
    fn rl_tasks(&self) -> Vec<Listed> {
        self.load_tasks(self.config.tasks_of("rl")).unwrap_or_default()
    }

    fn held_out_count(&self, tasks: usize) -> usize {
        (self.config.rl.validation * tasks as f64).ceil() as usize
    }

    /// In the order in which they are held out. Their ids decide it, so runs of different seeds
    /// hold out the same.
    fn candidates(&self, tasks: &[Listed]) -> Result<Vec<EnvTask>> {
        let evaluated = self.overlaps(tasks, &self.eval_tasks()?)?;
        let all = tasks.iter().map(|(_, task)| task);
        let mut candidates: Vec<_> =
            all.filter(|task| !evaluated.contains_key(task.id())).cloned().collect();
        candidates.sort_by_cached_key(|task| episode_seed(task.id(), &[]));
        Ok(candidates)
    }
}
