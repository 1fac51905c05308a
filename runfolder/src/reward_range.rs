//! The lowest and the highest reward that any episode of a run has had. RL's health checks judge a
//! reward by its position in this range, so shifting or scaling all rewards does not change a
//! verdict.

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
    /// Widens the range to include a step's rewards. Metrics from earlier releases hold only the
    /// mean reward, and their rewards are assumed to span at least 0 to 1.
    pub(crate) fn widen(&mut self, line: &Value) {
        let Some(mean) = line["reward"].as_f64().or(line["hinted_reward"].as_f64()) else { return };
        let lowest = line["lowest_reward"].as_f64().unwrap_or(mean.min(0.0));
        let highest = line["highest_reward"].as_f64().unwrap_or(mean.max(1.0));
        self.lowest = self.lowest.min(lowest);
        self.highest = self.highest.max(highest);
    }

    pub(crate) fn width(self) -> f64 {
        self.highest - self.lowest
    }

    /// Whether a mean reward exceeds the lowest reward by more than a rounding error.
    pub(crate) fn is_above_lowest(self, mean: f64) -> bool {
        mean > self.lowest && arc_rewards::differ(&[mean, self.lowest])
    }
}

/// Whether a line of metrics is that of an RL step. Its `reward` is null if all episodes had hints.
pub(crate) fn is_rl_step(line: &Value) -> bool {
    line["reward"].is_number() || line["hinted_reward"].is_number()
}
