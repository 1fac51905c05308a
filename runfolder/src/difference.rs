//! A checkpoint's scores on single tasks, and the paired difference between two checkpoints.

use arc_rewards::Estimate;
use serde::{Deserialize, Serialize};

/// How a checkpoint did on one task. `score` and `pass_at_1` are `None` if the task's answers are
/// unknown.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct TaskScore {
    /// ARC-AGI's official score.
    pub score: Option<f64>,
    /// The share of episodes that passed. Also `None` if no episode was played.
    pub pass_at_1: Option<f64>,
    /// The episodes' mean reward, in an environment whose rewards have a scale of their own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reward: Option<f64>,
}

impl TaskScore {
    /// The mean reward over the tasks, or `None` if no task has a reward. If the rewards equal the
    /// pass rates, the interval is that of a pass rate. If all rewards lie from 0 to 1, so does the
    /// interval.
    pub fn mean_reward(tasks: &[Self]) -> Option<Estimate> {
        let rewards: Vec<f64> = tasks.iter().filter_map(|task| task.reward).collect();
        if rewards.is_empty() {
            return None;
        }
        if tasks.iter().all(|task| task.reward == task.pass_at_1) {
            return Some(Estimate::of_scores(&rewards));
        }

        let mut estimate = Estimate::of_values(&rewards);
        if rewards.iter().all(|reward| (0.0..=1.0).contains(reward)) {
            estimate.low = estimate.low.max(0.0);
            estimate.high = estimate.high.min(1.0);
        }
        Some(estimate)
    }
}

/// One checkpoint's scores minus another's, paired by task.
#[derive(Clone, Debug, Serialize)]
pub struct Difference {
    /// The checkpoint whose scores are subtracted.
    pub checkpoint: String,
    pub score: Estimate,
    pub pass_at_1: Estimate,
    /// The difference in mean reward, in an environment whose rewards have a scale of their own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reward: Option<Estimate>,
    /// The tasks whose official score rose.
    pub gained: Vec<String>,
    /// The tasks whose official score fell.
    pub lost: Vec<String>,
}

impl Difference {
    /// Each entry of `tasks` holds a task's id, its score under the checkpoint of interest, and its
    /// score under `checkpoint`. Returns `None` if no task has both scores.
    pub fn paired(checkpoint: &str, tasks: &[(&str, TaskScore, TaskScore)]) -> Option<Self> {
        let changes_in = |metric: fn(&TaskScore) -> Option<f64>| -> Vec<f64> {
            tasks
                .iter()
                .filter_map(|(_, after, before)| Some(metric(after)? - metric(before)?))
                .collect()
        };
        let score_changes = changes_in(|task| task.score);
        if score_changes.is_empty() {
            return None;
        }

        let reward_changes = changes_in(|task| task.reward);
        let rewards_are_pass_rates = tasks.iter().all(|(_, after, before)| {
            after.reward == after.pass_at_1 && before.reward == before.pass_at_1
        });
        let reward = if reward_changes.is_empty() {
            None
        } else if rewards_are_pass_rates {
            Some(Estimate::of_differences(&reward_changes))
        } else {
            Some(Estimate::of_values(&reward_changes))
        };

        let mut gained = Vec::new();
        let mut lost = Vec::new();
        for &(id, after, before) in tasks {
            match (after.score, before.score) {
                (Some(after), Some(before)) if after > before => gained.push(id.to_owned()),
                (Some(after), Some(before)) if after < before => lost.push(id.to_owned()),
                _ => {}
            }
        }

        Some(Self {
            checkpoint: checkpoint.to_owned(),
            score: Estimate::of_differences(&score_changes),
            pass_at_1: Estimate::of_differences(&changes_in(|task| task.pass_at_1)),
            reward,
            gained,
            lost,
        })
    }
}
