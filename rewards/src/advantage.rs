use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What a group's centred rewards are divided by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Scaling {
    /// Nothing. Dividing would give the easiest and the hardest tasks the most weight.
    #[default]
    None,
    /// Their sample standard deviation, as in the original GRPO.
    Deviation,
}

/// Rewards this close are equal: `0.1 + 0.2` is `0.3`. The first bound is a share of their size, and
/// the second is for sums that cancel.
const RELATIVE_ROUNDING: f64 = 1e-12;
const ABSOLUTE_ROUNDING: f64 = 1e-15;

/// Whether any two of the rewards differ by more than rounding.
pub fn differ(rewards: &[f64]) -> bool {
    let lowest = rewards.iter().copied().fold(f64::INFINITY, f64::min);
    let highest = rewards.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    highest - lowest > RELATIVE_ROUNDING * highest.abs().max(lowest.abs()) + ABSOLUTE_ROUNDING
}

/// Each reward minus the group's mean. Equal rewards give exactly 0, whatever rounding would say.
pub fn advantages(rewards: &[f64], scaling: Scaling) -> Vec<f64> {
    if !differ(rewards) {
        return vec![0.0; rewards.len()];
    }
    let count = rewards.len() as f64;
    let mean = rewards.iter().sum::<f64>() / count;
    let centred = rewards.iter().map(|reward| reward - mean);
    let divisor = match scaling {
        Scaling::None => 1.0,
        Scaling::Deviation => (centred.clone().map(|x| x * x).sum::<f64>() / (count - 1.0)).sqrt(),
    };
    centred.map(|x| x / divisor).collect()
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
    fn equal_rewards_and_a_group_of_one_give_exactly_zero() {
        for scaling in [Scaling::None, Scaling::Deviation] {
            assert_eq!(advantages(&[0.35; 8], scaling), [0.0; 8]);
            assert_eq!(advantages(&[1.0], scaling), [0.0]);
            assert_eq!(advantages(&[0.1 + 0.2, 0.3], scaling), [0.0; 2]);
            assert_eq!(advantages(&[0.1 + 0.2 - 0.3, 0.0], scaling), [0.0; 2]);
        }
    }
}
