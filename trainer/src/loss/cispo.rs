//! CISPO: each token's log-probability is weighted by its clipped probability ratio. The weight is
//! a constant, so a clipped token still gets a gradient.

use super::ratios::{Gain, Ratios};

const DEFAULT_CLIP_LOW: f64 = 1.0;
const DEFAULT_CLIP_HIGH: f64 = 4.0;

pub(super) fn gain(sample: Ratios) -> Gain {
    let ratio = sample.log_ratio.detach().exp(); // [targets]
    let bounds = sample.bounds(DEFAULT_CLIP_LOW, DEFAULT_CLIP_HIGH);
    let clipped_ratio = ratio.clamp(bounds.lower, bounds.upper);
    Gain { values: &clipped_ratio * sample.logprobs, is_clipped: clipped_ratio.ne_tensor(&ratio) }
}
