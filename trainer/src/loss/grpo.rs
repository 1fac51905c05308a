//! GRPO: PPO's clipped objective, with a probability ratio for each token.

use super::ratios::{Gain, Ratios};

const DEFAULT_CLIP_LOW: f64 = 0.2;
const DEFAULT_CLIP_HIGH: f64 = 0.28;

pub(super) fn gain(sample: Ratios) -> Gain {
    let ratio = sample.log_ratio.exp(); // [targets]
    sample.ppo_clip(ratio, sample.bounds(DEFAULT_CLIP_LOW, DEFAULT_CLIP_HIGH))
}
