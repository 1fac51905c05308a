//! Remembers how each task has gone, and from that chooses the order in which a step draws its tasks.
//!
//! Only a mixed group, whose rewards differ, teaches anything. With `rl.prefer_mixed`, the tasks that
//! have lately given mixed groups tend to come first. So do the tasks with a hint, which is there to
//! make their groups mixed.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use arc_data::files::Fingerprint;
use arc_runfolder::TrainerState;
use arc_settings::HintSettings;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::{Deserialize, Serialize};
use serde_json::{from_value, json};

use super::groups::Groups;
use super::hints::Hints;
use super::metrics::HintMetrics;
use crate::datasets::Solutions;

/// Each new group of a task multiplies the counts of the task's earlier groups by this factor,
/// because the policy has moved on.
const DECAY: f64 = 0.8;

#[derive(Clone, Debug, Default)]
pub(super) struct Curriculum {
    /// The history of each task that has been played, by task id.
    histories: BTreeMap<String, TaskHistory>,
    pub(super) hints: Hints,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct TaskHistory {
    /// Like `pass_rate`, this count is stored for users to read, and has no effect on the order.
    episodes: usize,
    /// An exponential moving average of the groups' mean rewards.
    pass_rate: f64,
    /// The number of groups, with earlier groups decayed.
    groups: f64,
    /// The number of mixed groups, with earlier groups decayed.
    mixed_groups: f64,
}

impl Curriculum {
    pub(super) fn load(state: &TrainerState) -> Result<Self> {
        let damaged = "the checkpoint's curriculum is damaged";
        let hints: Option<Hints> = from_value(state.hints.clone()).context(damaged)?;
        Ok(Self {
            histories: from_value(json!(state.curriculum)).context(damaged)?,
            hints: hints.unwrap_or_default(),
        })
    }

    pub(super) fn store(&self, state: &mut TrainerState) -> Result<()> {
        state.curriculum = from_value(json!(self.histories))?;
        state.hints = json!(Some(&self.hints).filter(|hints| **hints != Hints::default()));
        Ok(())
    }

    /// Adds a step's groups to the histories of their tasks, and adjusts the tasks' hints. The
    /// result is `None` if RL has no hints.
    pub(super) fn learn(
        &mut self,
        groups: &Groups,
        solutions: &Solutions,
        settings: &HintSettings,
    ) -> Option<HintMetrics> {
        // A hinted group says nothing of how its task goes without the hint.
        for group in groups.all.iter().filter(|group| !group.is_hinted()) {
            let rewards: Vec<f64> = group.episodes.iter().map(|episode| episode.reward).collect();
            self.add_group(&group.task_id, &rewards, group.is_mixed());
        }

        let changed_hints = self.hints.learn(groups, solutions, settings);
        (!solutions.is_empty()).then(|| HintMetrics::of(groups, changed_hints))
    }

    fn add_group(&mut self, task_id: &str, rewards: &[f64], is_mixed: bool) {
        if rewards.is_empty() {
            return;
        }
        let history = self.histories.entry(task_id.to_owned()).or_default();
        history.episodes += rewards.len();
        history.groups = DECAY * history.groups + 1.0;
        history.mixed_groups = DECAY * history.mixed_groups + f64::from(is_mixed);

        let mean_reward = rewards.iter().sum::<f64>() / rewards.len() as f64;
        history.pass_rate += (mean_reward - history.pass_rate) / history.groups;
    }

    /// The indices of all the tasks in a random order, from whose start a step takes its tasks.
    ///
    /// If `prefer_mixed`, a task's chance of coming next is in proportion to its weight. `seed` holds
    /// the run's seed and the step.
    pub(super) fn order<'a>(
        &self,
        task_ids: impl Iterator<Item = &'a str>,
        prefer_mixed: bool,
        seed: [u64; 2],
    ) -> Vec<usize> {
        let seed = Fingerprint::default().add(seed.map(u64::to_le_bytes).concat()).number();
        let mut random = ChaCha8Rng::seed_from_u64(seed);

        // Sorting by exponential variates, with the weights as rates, samples without replacement.
        let mut variates = Vec::new();
        for task_id in task_ids {
            let weight = if prefer_mixed { self.weight(task_id) } else { 1.0 };
            variates.push(-random.random::<f64>().ln() / weight);
        }
        let mut order: Vec<usize> = (0..variates.len()).collect();
        order.sort_by(|&a, &b| variates[a].total_cmp(&variates[b]));
        order
    }

    /// The square of the estimated chance that the task gives a mixed group. The estimate is a half
    /// for a new task, and never 0. Squaring makes the preference for mixed tasks stronger.
    /// A task with a hint counts as if all its groups had been mixed.
    fn weight(&self, task_id: &str) -> f64 {
        let history = self.histories.get(task_id).cloned().unwrap_or_default();
        let is_hinted = self.hints.is_promising(task_id);
        let mixed_groups = if is_hinted { history.groups } else { history.mixed_groups };
        let mixed_chance = (mixed_groups + 0.5) / (history.groups + 1.0);
        mixed_chance.powi(2)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::Curriculum;

    #[test]
    fn a_task_with_a_mixed_group_comes_first_nine_times_as_often_as_one_with_a_flat_group() {
        let tasks = ["mixed", "new", "flat"];
        let mut curriculum = Curriculum::default();
        curriculum.add_group("mixed", &[0.0, 1.0], true);
        curriculum.add_group("flat", &[0.0, 0.0], false);

        // The weights (3/4)², (1/2)² and (1/4)² are in the ratio 9 : 4 : 1.
        for (prefer_mixed, expected_counts) in [(true, [2700, 1200, 300]), (false, [1400; 3])] {
            let first_task =
                |step| tasks[curriculum.order(tasks.into_iter(), prefer_mixed, [0, step])[0]];
            for (task, expected) in tasks.iter().zip(expected_counts) {
                let count = (0..4200).filter(|&step| first_task(step) == *task).count();
                assert!(count.abs_diff(expected) < 100, "{task}: {count}");
            }
        }
    }

    #[test]
    fn a_failing_task_with_a_hint_weighs_as_much_as_a_mixed_one() {
        let mut curriculum = Curriculum::default();
        curriculum.add_group("mixed", &[0.0, 1.0], true);
        curriculum.add_group("hinted", &[0.0, 0.0], false);
        let hint = json!({"share": 0.5, "last_change": 0.25, "is_exhausted": false});
        let stored = json!({"tasks": {"hinted": hint}, "lately_solved": []});
        curriculum.hints = from_value(stored).unwrap();

        assert_eq!(curriculum.weight("hinted"), curriculum.weight("mixed"));
    }

    #[test]
    fn an_earlier_group_counts_for_less_in_the_pass_rate() {
        let mut curriculum = Curriculum::default();
        curriculum.add_group("task", &[0.0, 1.0], true);
        curriculum.add_group("task", &[1.0, 1.0], false);

        let expected = (0.8 * 0.5 + 1.0) / 1.8;
        assert!((curriculum.histories["task"].pass_rate - expected).abs() < 1e-12);
    }
}
