//! The yardstick of RL's guards. They judge a reward by where it lies between the lowest and the
//! highest that any episode has had, so that no shift or scaling of the rewards changes a verdict.

use serde_json::Value;

#[derive(Clone, Copy)]
pub(crate) struct RewardRange {
    pub(crate) lowest: f64,
    highest: f64,
}

impl Default for RewardRange {
    fn default() -> Self {
        Self { lowest: f64::INFINITY, highest: f64::NEG_INFINITY }
    }
}

impl RewardRange {
    /// Takes in a step's metrics. Those of earlier releases have only the mean, and are taken to
    /// span at least 0 to 1.
    pub(crate) fn widen(&mut self, line: &Value) {
        let Some(mean) = line["reward"].as_f64() else { return };
        self.lowest = self.lowest.min(line["lowest_reward"].as_f64().unwrap_or(mean.min(0.0)));
        self.highest = self.highest.max(line["highest_reward"].as_f64().unwrap_or(mean.max(1.0)));
    }

    pub(crate) fn width(self) -> f64 {
        self.highest - self.lowest
    }

    /// Whether a mean is above the lowest reward by more than its rounding.
    pub(crate) fn is_above_lowest(self, mean: f64) -> bool {
        mean > self.lowest && arc_rewards::differ(&[mean, self.lowest])
    }
}
