//! How well each of a stage's adapters has done, and so which checkpoint is the best.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::divergence::Divergence;
use crate::reward_range::RewardRange;

/// Mean rewards, by the number of steps that the adapter had taken.
#[derive(Default)]
pub(crate) struct Ratings {
    /// Of the training episodes that it played.
    trained: BTreeMap<u64, f64>,
    pub(crate) held_out: BTreeMap<u64, f64>,
    pub(crate) range: RewardRange,
    /// Each step of RL with its mean reward, and whether any of its groups was mixed.
    pub(crate) rewards: Vec<(u64, f64, bool)>,
    /// Each step of SFT with its loss.
    losses: Vec<(u64, f64)>,
}

impl Ratings {
    /// Takes in a line of the metrics.
    pub(crate) fn note(&mut self, line: &Value) {
        let Some((step, reward)) = line["step"].as_u64().zip(line["reward"].as_f64()) else {
            self.losses.extend(line["step"].as_u64().zip(line["loss"].as_f64()));
            return;
        };
        let age = line["mean_staleness"].as_f64().or(line["staleness"].as_f64()).unwrap_or(0.0);
        self.trained.insert(step.saturating_sub(1 + age.round() as u64), reward);
        self.range.widen(line);
        self.rewards.push((step, reward, line["mixed_groups"] != 0));
        let checks =
            [(step.saturating_sub(1), "validation_reward_before"), (step, "validation_reward")];
        self.held_out
            .extend(checks.iter().filter_map(|(at, key)| Some((*at, line[key].as_f64()?))));
    }

    pub(crate) fn divergence(&self) -> Option<Divergence> {
        Divergence::find(&self.losses)
    }

    /// Episodes that outlive updates are trained on some steps after their adapter's checkpoint.
    pub(crate) fn awaits(&self, step: u64) -> bool {
        self.trained.last_key_value().is_some_and(|(last, _)| step > *last)
    }

    /// Of `steps`, or 0 for the starting adapter, the best on held-out tasks. The later wins a tie.
    pub(crate) fn best_held_out(&self, steps: &[u64]) -> Option<u64> {
        let checked = self.held_out.iter().filter(|(step, _)| **step == 0 || steps.contains(step));
        checked.max_by(|a, b| a.1.total_cmp(b.1)).map(|(step, _)| *step)
    }

    /// The one with the highest training reward, and the last that is at least halfway up to that
    /// from the lowest reward.
    pub(crate) fn best_and_healthy(&self, steps: &[u64]) -> Option<[u64; 2]> {
        let rated =
            || steps.iter().filter_map(|step| Some((*step, *self.trained.range(step..).next()?.1)));
        let floor = self.range.lowest;
        let (best, most) = rated()
            .max_by(|a, b| a.1.total_cmp(&b.1))
            .filter(|(_, most)| self.range.is_above_lowest(*most))?;
        Some([best, rated().rfind(|(_, reward)| *reward >= floor.midpoint(most))?.0])
    }

    /// On held-out tasks if there are any, and else in training.
    pub(crate) fn best(&self, steps: &[u64]) -> Option<u64> {
        self.best_held_out(steps).or_else(|| Some(self.best_and_healthy(steps)?[0]))
    }
}
