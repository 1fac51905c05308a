//! GSPO: PPO's clipped objective, with one probability ratio for the whole sequence.

use super::ratios::{Gain, Ratios};

const DEFAULT_CLIP_LOW: f64 = 3e-4;
const DEFAULT_CLIP_HIGH: f64 = 4e-4;

pub(super) fn gain(sample: Ratios) -> Gain {
    // The weights sum to 1, so this scalar is the geometric mean of the tokens' ratios.
    let sequence_ratio = sample.log_ratio.dot(sample.weights).exp();
    let ratio = sequence_ratio.expand_as(sample.logprobs); // [targets]
    sample.ppo_clip(ratio, sample.bounds(DEFAULT_CLIP_LOW, DEFAULT_CLIP_HIGH))
}
