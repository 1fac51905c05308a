//! How each task has gone, and so which to play next. Only a mixed group teaches anything.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use arc_data::files::Fingerprint;
use arc_runfolder::TrainerState;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::{Deserialize, Serialize};
use serde_json::{from_value, json};

use super::groups::Groups;

/// What a task's earlier groups still count for after each new one, as the policy moves on.
const FADING: f64 = 0.8;

/// By task id.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Curriculum(BTreeMap<String, Record>);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Record {
    episodes: usize,
    /// The mean reward, with earlier groups faded.
    pass_rate: f64,
    /// Counts that fade in the same way.
    groups: f64,
    mixed_groups: f64,
}

impl Curriculum {
    pub(super) fn load(state: &TrainerState) -> Result<Self> {
        from_value(json!(state.curriculum)).context("the checkpoint's curriculum is damaged")
    }

    pub(super) fn store(&self, state: &mut TrainerState) -> Result<()> {
        from_value(json!(self)).map(|all| state.curriculum = all).map_err(Into::into)
    }

    pub(super) fn learn(&mut self, groups: &Groups) {
        for group in &groups.all {
            let rewards: Vec<f64> = group.episodes.iter().map(|each| each.reward).collect();
            self.note(&group.task_id, &rewards, group.is_mixed());
        }
    }

    fn note(&mut self, task: &str, rewards: &[f64], is_mixed: bool) {
        if rewards.is_empty() {
            return;
        }
        let record = self.0.entry(task.to_owned()).or_default();
        record.episodes += rewards.len();
        record.groups = FADING * record.groups + 1.0;
        record.mixed_groups = FADING * record.mixed_groups + f64::from(is_mixed);
        let mean = rewards.iter().sum::<f64>() / rewards.len() as f64;
        record.pass_rate += (mean - record.pass_rate) / record.groups;
    }

    /// The indices of all the tasks, drawn one by one with chances in proportion to their weights.
    pub(super) fn order<'a>(
        &self,
        task_ids: impl Iterator<Item = &'a str>,
        prefer_mixed: bool,
        seed: [u64; 2],
    ) -> Vec<usize> {
        let seed = Fingerprint::default().add(seed.map(u64::to_le_bytes).concat()).number();
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        // Sorting by exponential variates with the weights as rates samples without replacement.
        let time = |(index, id)| {
            let weight = if prefer_mixed { self.weight(id) } else { 1.0 };
            (-random.random::<f64>().ln() / weight, index)
        };
        let mut times: Vec<(f64, usize)> = task_ids.enumerate().map(time).collect();
        times.sort_by(|a, b| a.0.total_cmp(&b.0));
        times.into_iter().map(|(_, index)| index).collect()
    }

    /// The square of the chance of a mixed group, which is a half for a new task and never 0.
    fn weight(&self, task: &str) -> f64 {
        let Record { groups, mixed_groups, .. } = self.0.get(task).cloned().unwrap_or_default();
        ((mixed_groups + 0.5) / (groups + 1.0)).powi(2)
    }
}

#[cfg(test)]
mod tests {
    use super::Curriculum;

    #[test]
    fn a_task_with_a_mixed_group_comes_first_nine_times_as_often_as_one_with_a_flat_group() {
        let tasks = ["mixed", "new", "flat"];
        let mut curriculum = Curriculum::default();
        curriculum.note("mixed", &[0.0, 1.0], true);
        curriculum.note("flat", &[0.0, 0.0], false);
        // (3/4)², (1/2)² and (1/4)² are as 9, 4 and 1.
        for (prefer_mixed, expected) in [(true, [2700, 1200, 300]), (false, [1400; 3])] {
            let first =
                |step| tasks[curriculum.order(tasks.into_iter(), prefer_mixed, [0, step])[0]];
            for (task, expected) in tasks.iter().zip(expected) {
                let count = (0..4200).filter(|&step| first(step) == *task).count();
                assert!(count.abs_diff(expected) < 100, "{task}: {count}");
            }
        }
        curriculum.note("mixed", &[1.0, 1.0], false);
        assert!((curriculum.0["mixed"].pass_rate - (0.8 * 0.5 + 1.0) / 1.8).abs() < 1e-12);
    }
}
