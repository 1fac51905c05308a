use arc_rewards::Estimate;
use serde::{Deserialize, Serialize};

/// How a checkpoint did on one task. Both are `None` without answers.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct TaskScore {
    /// The official one.
    pub score: Option<f64>,
    /// `None` too if no episode was played.
    pub pass_at_1: Option<f64>,
    /// The mean, where rewards have a scale of their own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reward: Option<f64>,
}

impl TaskScore {
    /// The mean reward over tasks, if they have rewards. Where each is 0 or 1, it is a pass rate
    /// and has that interval. Rewards from 0 to 1 never get an interval that reaches past those.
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

#[derive(Clone, Debug, Serialize)]
pub struct Difference {
    /// The checkpoint that is subtracted.
    pub checkpoint: String,
    pub score: Estimate,
    pub pass_at_1: Estimate,
    /// Where rewards have a scale of their own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reward: Option<Estimate>,
    /// The tasks whose official score rose.
    pub gained: Vec<String>,
    /// Those where it fell.
    pub lost: Vec<String>,
}

impl Difference {
    /// From each task's id, its score, and its score under `checkpoint`. `None` without answers.
    pub fn paired(checkpoint: &str, tasks: &[(&str, TaskScore, TaskScore)]) -> Option<Self> {
        let changes = |of: fn(&TaskScore) -> Option<f64>| {
            tasks
                .iter()
                .filter_map(move |(id, after, before)| Some((*id, of(after)? - of(before)?)))
        };
        let estimate =
            |of| Estimate::of_differences(&Vec::from_iter(changes(of).map(|(_, by)| by)));
        let ids = |sign: f64| {
            let moved = changes(|task| task.score).filter(|(_, change)| change * sign > 0.0);
            moved.map(|(id, _)| id.to_owned()).collect()
        };
        let rewards: Vec<f64> = changes(|task| task.reward).map(|(_, by)| by).collect();
        let mut sides = tasks.iter().flat_map(|(_, after, before)| [after, before]);
        let rewards_are_passes = sides.all(|task| task.reward == task.pass_at_1);
        let of_rewards =
            if rewards_are_passes { Estimate::of_differences } else { Estimate::of_values };
        changes(|task| task.score).next().map(|_| Self {
            checkpoint: checkpoint.to_owned(),
            score: estimate(|task| task.score),
            pass_at_1: estimate(|task| task.pass_at_1),
            reward: (!rewards.is_empty()).then(|| of_rewards(&rewards)),
            gained: ids(1.0),
            lost: ids(-1.0),
        })
    }
}
