use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;
use tch::Tensor;

/// The bounds of the objective: the `[rl.clip]` section of a config.
#[derive(Clone, Copy, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Clipping {
    /// How far below 1 the ratio's bound lies. By default 0.2 for GRPO, 1 for CISPO and 0.0003
    /// for GSPO.
    pub low: Option<f64>,
    /// How far above 1. By default 0.28, 4 and 0.0004.
    pub high: Option<f64>,
    /// The cap on the weight that corrects for the sampler's rounding and staleness.
    #[default = 2.0]
    pub sampler_weight: f64,
}

/// What a policy loss takes of one sample. Each tensor has an entry for each target. The loss
/// returns each target's gain, which the advantage multiplies, and whether it was clipped.
pub(super) struct Ratios<'a> {
    pub(super) logprobs: &'a Tensor,
    pub(super) log_ratio: &'a Tensor,
    pub(super) weights: &'a Tensor,
    pub(super) advantage: f32,
    pub(super) clipping: Clipping,
}

impl Ratios<'_> {
    /// From the loss's default distances from 1.
    pub(super) fn bounds(&self, low: f64, high: f64) -> (f64, f64) {
        (1.0 - self.clipping.low.unwrap_or(low), 1.0 + self.clipping.high.unwrap_or(high))
    }

    /// PPO's `min(ratio * A, clip(ratio) * A)`: only one bound can act, and A's sign says which.
    pub(super) fn clip(&self, ratio: Tensor, (low, high): (f64, f64)) -> (Tensor, Tensor) {
        let gain = if self.advantage > 0.0 { ratio.clamp_max(high) } else { ratio.clamp_min(low) };
        let is_clipped = gain.ne_tensor(&ratio);
        (gain, is_clipped)
    }
}
