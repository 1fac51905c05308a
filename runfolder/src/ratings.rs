//! Rates a stage's checkpoints by the rewards in its metrics, to decide which checkpoint is the
//! best and which ones must be kept. A checkpoint is identified by the number of steps that its
//! adapter had taken.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::divergence::Divergence;
use crate::reward_range::{RewardRange, is_rl_step};

#[derive(Default)]
pub(crate) struct Ratings {
    /// The mean reward of training episodes, by the step of the adapter that sampled them.
    training_rewards: BTreeMap<u64, f64>,
    /// The mean reward on held-out tasks, by the step of the adapter that was checked.
    pub(crate) held_out: BTreeMap<u64, f64>,
    pub(crate) range: RewardRange,
    /// One entry for each RL step.
    pub(crate) rewards: Vec<StepReward>,
    /// For each SFT step: its number and its loss.
    losses: Vec<(u64, f64)>,
}

/// How one step of RL went.
#[derive(Clone, Copy)]
pub struct StepReward {
    pub step: u64,
    /// The mean over the step's episodes without a hint. `None` if all had one.
    pub reward: Option<f64>,
    /// Whether the step had nothing to learn from, and changed no hint.
    pub is_idle: bool,
}

/// A checkpoint's step, with its mean reward.
#[derive(Clone, Copy)]
struct Rated {
    step: u64,
    reward: f64,
}

impl Ratings {
    /// Adds one line of `metrics.jsonl`.
    pub(crate) fn note(&mut self, line: &Value) {
        let Some(step) = line["step"].as_u64() else { return };
        if is_rl_step(line) {
            self.note_rl_step(step, line);
        } else if let Some(loss) = line["loss"].as_f64() {
            self.losses.push((step, loss));
        }
    }

    fn note_rl_step(&mut self, step: u64, line: &Value) {
        // A step trains on episodes from the previous step's adapter, or from an older one if they
        // are stale.
        let staleness =
            line["mean_staleness"].as_f64().or(line["staleness"].as_f64()).unwrap_or(0.0);
        let sampler_step = step.saturating_sub(1 + staleness.round() as u64);
        let reward = line["reward"].as_f64();
        if let Some(reward) = reward {
            self.training_rewards.insert(sampler_step, reward);
        }

        self.range.widen(line);
        let has_taught = line["mixed_groups"] != 0 || line["teacher_kl"].is_number();
        let has_changed_hints = line["changed_hints"].as_u64() > Some(0);
        self.rewards.push(StepReward { step, reward, is_idle: !has_taught && !has_changed_hints });

        if let Some(reward) = line["validation_reward_before"].as_f64() {
            self.held_out.insert(step.saturating_sub(1), reward);
        }
        if let Some(reward) = line["validation_reward"].as_f64() {
            self.held_out.insert(step, reward);
        }
    }

    /// Whether, and where, the SFT loss has diverged.
    pub(crate) fn divergence(&self) -> Option<Divergence> {
        Divergence::find(&self.losses)
    }

    /// Whether the checkpoint at `step` has yet to be rated. With stale rollouts, an adapter's
    /// episodes are trained on, and logged, several steps after its checkpoint was saved.
    pub(crate) fn awaits(&self, step: u64) -> bool {
        self.training_rewards.last_key_value().is_some_and(|(last_rated, _)| step > *last_rated)
    }

    /// The checkpoint with the highest held-out reward, among `steps` and step 0, the starting
    /// adapter. The later checkpoint wins a tie.
    pub(crate) fn best_held_out(&self, steps: &[u64]) -> Option<u64> {
        let checked = self.held_out.iter().filter(|(step, _)| **step == 0 || steps.contains(step));
        checked.max_by(|(_, a), (_, b)| a.total_cmp(b)).map(|(step, _)| *step)
    }

    /// Returns two of `steps`: the checkpoint with the highest training reward, and the last
    /// healthy one. A checkpoint is healthy if its reward is at least halfway from the lowest
    /// reward to the best's.
    pub(crate) fn best_and_healthy(&self, steps: &[u64]) -> Option<[u64; 2]> {
        let rated: Vec<Rated> =
            steps.iter().filter_map(|&step| self.rate_by_training(step)).collect();
        let best = rated.iter().max_by(|a, b| a.reward.total_cmp(&b.reward))?;
        if !self.range.is_above_lowest(best.reward) {
            return None;
        }
        let healthy_reward = self.range.lowest.midpoint(best.reward);
        let last_healthy = rated.iter().rfind(|checkpoint| checkpoint.reward >= healthy_reward)?;
        Some([best.step, last_healthy.step])
    }

    /// The best of `steps` by held-out reward or, without held-out checks, by training reward.
    pub(crate) fn best(&self, steps: &[u64]) -> Option<u64> {
        self.best_held_out(steps).or_else(|| self.best_and_healthy(steps).map(|[best, _]| best))
    }

    /// Rates a checkpoint by its own episodes, or else by those of the next adapter that sampled
    /// any.
    fn rate_by_training(&self, step: u64) -> Option<Rated> {
        let (_, &reward) = self.training_rewards.range(step..).next()?;
        Some(Rated { step, reward })
    }
}
