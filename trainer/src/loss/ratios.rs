//! The input and the output of a policy loss, and the clipping that the policy losses share.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;
use tch::Tensor;

/// The `[rl.clip]` section of a config: the bounds on the probability ratios in the loss.
#[derive(Clone, Copy, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Clipping {
    /// The probability ratio's lower bound is 1 minus this value. By default 0.2 for GRPO, 1 for
    /// CISPO and 0.0003 for GSPO.
    pub low: Option<f64>,
    /// The probability ratio's upper bound is 1 plus this value. By default 0.28 for GRPO, 4 for
    /// CISPO and 0.0004 for GSPO.
    pub high: Option<f64>,
    /// The cap of truncated importance sampling. Each token is weighted by the trainer's
    /// probability over the sampler's, up to this cap, which corrects for the sampler's rounding
    /// and staleness.
    #[default = 2.0]
    pub sampler_weight: f64,
}

/// The input of a policy loss, for one sample.
pub(super) struct Ratios<'a> {
    /// `[targets]`: the log-probabilities under the current policy.
    pub(super) logprobs: &'a Tensor,
    /// `[targets]`: `logprobs` minus the log-probabilities before the step's first update.
    pub(super) log_ratio: &'a Tensor,
    /// `[targets]`: the targets' weights in the loss. For GSPO they sum to 1.
    pub(super) weights: &'a Tensor,
    /// `[targets]`
    pub(super) advantages: &'a Tensor,
    pub(super) clipping: Clipping,
}

/// The output of a policy loss, for one sample.
pub(super) struct Gain {
    /// `[targets]`: training maximises these values times the advantage.
    pub(super) values: Tensor,
    /// `[targets]` of booleans: whether a bound changed the target's ratio.
    pub(super) is_clipped: Tensor,
}

/// The range to which a probability ratio is clipped.
pub(super) struct Bounds {
    pub(super) lower: f64,
    pub(super) upper: f64,
}

impl Ratios<'_> {
    /// The configured bounds. The arguments are the loss's defaults for [`Clipping::low`] and
    /// [`Clipping::high`].
    pub(super) fn bounds(&self, default_low: f64, default_high: f64) -> Bounds {
        Bounds {
            lower: 1.0 - self.clipping.low.unwrap_or(default_low),
            upper: 1.0 + self.clipping.high.unwrap_or(default_high),
        }
    }

    /// PPO's `min(ratio * A, clip(ratio) * A)`, without the factor `A`. Only one bound can act, and
    /// the sign of the token's advantage `A` says which.
    pub(super) fn ppo_clip(&self, ratio: Tensor, bounds: Bounds) -> Gain {
        let is_encouraged = self.advantages.gt(0.0);
        let values = ratio
            .clamp_max(bounds.upper)
            .where_self(&is_encouraged, &ratio.clamp_min(bounds.lower));
        let is_clipped = values.ne_tensor(&ratio);
        Gain { values, is_clipped }
    }
}
