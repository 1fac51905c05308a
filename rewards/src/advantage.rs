//! GRPO's advantages: each rollout's reward relative to the other rollouts of the same task.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What a group's centred rewards are divided by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Scaling {
    /// No scaling. Scaling by the standard deviation gives the easiest and the hardest tasks the
    /// most weight.
    #[default]
    None,
    /// The sample standard deviation of the group's rewards, as in the original GRPO.
    Deviation,
    /// The mean of the group's rewards (MaxRL), which gives the hardest tasks the most weight. If a
    /// group has negative rewards, the mean is measured from the lowest of them, and not from 0.
    Mean,
}

/// Rewards that differ by at most this share of their size count as equal, like `0.1 + 0.2` and
/// `0.3`.
const RELATIVE_TOLERANCE: f64 = 1e-12;
/// The tolerance near zero, for sums that cancel, like `0.1 + 0.2 - 0.3`.
const ABSOLUTE_TOLERANCE: f64 = 1e-15;

/// Whether any two of the rewards differ by more than rounding error.
pub fn differ(rewards: &[f64]) -> bool {
    let lowest = rewards.iter().copied().fold(f64::INFINITY, f64::min);
    let highest = rewards.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let magnitude = highest.abs().max(lowest.abs());
    highest - lowest > RELATIVE_TOLERANCE * magnitude + ABSOLUTE_TOLERANCE
}

/// Each reward minus the group's mean, divided as `scaling` says. If the rewards are equal up to
/// rounding error, every advantage is exactly 0.
pub fn advantages(rewards: &[f64], scaling: Scaling) -> Vec<f64> {
    if !differ(rewards) {
        return vec![0.0; rewards.len()];
    }

    let count = rewards.len() as f64;
    let mean = rewards.iter().sum::<f64>() / count;
    let centred: Vec<f64> = rewards.iter().map(|reward| reward - mean).collect();

    let divisor = match scaling {
        Scaling::None => 1.0,
        Scaling::Deviation => {
            let sum_of_squares: f64 = centred.iter().map(|value| value * value).sum();
            (sum_of_squares / (count - 1.0)).sqrt()
        }
        // A mean near or below 0 would blow the advantages up, or turn them round.
        Scaling::Mean => mean - rewards.iter().copied().fold(0.0, f64::min),
    };
    centred.iter().map(|value| value / divisor).collect()
}

#[cfg(test)]
mod tests {
    use super::{Scaling, advantages};

    #[test]
    fn rewards_are_centred_and_scaled_only_on_request() {
        let rewards = [1.0, 0.0, 0.0, 0.0];
        assert_eq!(advantages(&rewards, Scaling::None), [0.75, -0.25, -0.25, -0.25]);
        assert_eq!(advantages(&rewards, Scaling::Deviation), [1.5, -0.5, -0.5, -0.5]);
    }

    #[test]
    fn scaling_by_the_mean_weighs_a_rare_success_most() {
        assert_eq!(advantages(&[1.0, 0.0, 0.0, 0.0], Scaling::Mean), [3.0, -1.0, -1.0, -1.0]);
        assert_eq!(advantages(&[1.0, 1.0, 0.0, 0.0], Scaling::Mean), [1.0, 1.0, -1.0, -1.0]);
        assert_eq!(advantages(&[3.0, 1.0], Scaling::Mean), [0.5, -0.5]);
    }

    #[test]
    fn a_mean_of_zero_or_less_leaves_the_better_episode_better() {
        assert_eq!(advantages(&[1.0, -1.0], Scaling::Mean), [1.0, -1.0]);
        assert_eq!(advantages(&[-1.0, -5.0, -5.0, -5.0], Scaling::Mean), [3.0, -1.0, -1.0, -1.0]);
    }

    #[test]
    fn equal_rewards_and_a_group_of_one_give_exactly_zero() {
        for scaling in [Scaling::None, Scaling::Deviation, Scaling::Mean] {
            assert_eq!(advantages(&[0.35; 8], scaling), [0.0; 8]);
            assert_eq!(advantages(&[1.0], scaling), [0.0]);
            assert_eq!(advantages(&[0.1 + 0.2, 0.3], scaling), [0.0; 2]);
            assert_eq!(advantages(&[0.1 + 0.2 - 0.3, 0.0], scaling), [0.0; 2]);
        }
    }
}
