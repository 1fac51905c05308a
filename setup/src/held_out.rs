//! Sets some of RL's tasks aside, to choose among its checkpoints.

use std::collections::HashSet;

use anyhow::Result;
use arc_envs::EnvTask;
use arc_files::bad_input;
use arc_rollout::episode_seed;

use crate::datasets::{Datasets, Listed};

impl Datasets<'_> {
    /// Takes `rl.validation` of the tasks out. Their ids decide which, so runs of different seeds
    /// hold out the same. None overlaps `eval.tasks`, or any task that is left.
    pub fn hold_out(&self, tasks: &mut Vec<Listed>) -> Result<Vec<EnvTask>> {
        let count = (self.config.rl.validation * tasks.len() as f64).ceil() as usize;
        if count == 0 {
            return Ok(Vec::new());
        }
        let evaluated = self.overlaps(tasks, &self.eval_tasks()?)?;
        let all = tasks.iter().map(|(_, task)| task);
        let mut held_out: Vec<_> = all.filter(|task| !evaluated.contains_key(task.id())).collect();
        held_out.sort_by_cached_key(|task| episode_seed(task.id(), &[]));
        let held_out: Vec<EnvTask> = held_out.into_iter().take(count).cloned().collect();

        let ids: HashSet<_> = held_out.iter().map(EnvTask::id).collect();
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
}
