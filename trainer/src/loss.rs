//! The loss of one sample's targets, summed. The trainer divides by the whole step's weight.

use serde::{Deserialize, Serialize};
use tch::{Kind, Tensor};

use crate::sample::Sample;

/// The bounds of the GRPO objective: the `[rl.clip]` section of a config.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Clipping {
    /// A token is pushed down no further once its probability has fallen by this share.
    pub low: f64,
    /// A token is pushed up no further once its probability has risen by this share.
    pub high: f64,
    /// The cap on the weight that corrects for the sampler's distribution.
    pub sampler_weight: f64,
}

impl Default for Clipping {
    fn default() -> Self {
        Self { low: 0.2, high: 0.28, sampler_weight: 2.0 }
    }
}

/// Sums over tokens. They stay on the device until the step ends.
pub(crate) struct Sums {
    pub(crate) loss: Tensor,
    /// Of the absolute difference between the sampler's and the trainer's log-probabilities.
    pub(crate) sampler_gap: Tensor,
    pub(crate) clipped: Tensor,
}

pub(crate) fn sums(sample: &Sample, logprobs: &Tensor, clipping: &Clipping) -> Sums {
    let tensor = |values: &[f32]| Tensor::from_slice(values).to(logprobs.device());
    let weights = tensor(&sample.targets().map(|place| sample.weights[place]).collect::<Vec<_>>());
    let Some(rl) = &sample.reinforcement else {
        let loss = -logprobs.dot(&weights);
        return Sums { sampler_gap: loss.zeros_like(), clipped: loss.zeros_like(), loss };
    };
    let old_logprobs = rl.old_logprobs.as_deref().map_or_else(|| logprobs.detach(), tensor);
    let gap = &old_logprobs - tensor(&rl.sampler_logprobs);
    let correction = gap.exp().clamp_max(clipping.sampler_weight);
    let ratio = (logprobs - old_logprobs).exp();
    // min(ratio * A, clip(ratio) * A): only one bound can act, and the sign of A says which.
    let bounded = if rl.advantage > 0.0 {
        ratio.clamp_max(1.0 + clipping.high)
    } else {
        ratio.clamp_min(1.0 - clipping.low)
    };
    Sums {
        loss: bounded.dot(&(weights * correction)) * -f64::from(rl.advantage),
        sampler_gap: gap.abs().sum(Kind::Float),
        clipped: bounded.ne_tensor(&ratio).sum(Kind::Float),
    }
}
