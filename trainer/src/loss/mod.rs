//! The loss of one sample's targets, summed. The trainer divides by the whole step's divisor.

mod cispo;
mod grpo;
mod gspo;
mod ratios;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tch::{Kind, Tensor};

pub use self::ratios::Clipping;
use self::ratios::Ratios;
use crate::sample::Sample;

/// Raised by a release that changes what a loss computes, so that no run goes on under another
/// one unnoticed.
pub const LOSS_VERSION: u64 = 1;

/// How an advantage becomes a loss. The ratio is of the present probability to that before the
/// step's first update.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Loss {
    /// A token whose ratio has passed its bound gets no gradient.
    #[default]
    Grpo,
    /// Every token keeps its gradient, weighted by its bounded ratio.
    Cispo,
    /// GRPO with one ratio for an episode, the geometric mean of its tokens'. Episodes weigh alike.
    Gspo,
}

/// What RL minimises. Samples without a reinforcement are imitated, under the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Objective {
    pub loss: Loss,
    pub clipping: Clipping,
    /// The weight of the KL term, for samples that have reference log-probabilities.
    pub kl: f64,
}

/// Sums over a sample's targets. They stay on the device until the step ends.
pub(crate) struct Sums {
    pub(crate) loss: Tensor,
    /// Of the absolute difference between the sampler's and the trainer's log-probabilities.
    pub(crate) sampler_gap: Tensor,
    pub(crate) clipped: Tensor,
    pub(crate) kl: Tensor,
}

impl Objective {
    /// The weight of all the targets, or for GSPO the number of episodes that have any.
    pub(crate) fn divisor(&self, samples: &[Sample]) -> f64 {
        let weights = samples.iter().map(Sample::weight);
        match self.loss {
            Loss::Gspo => weights.filter(|weight| *weight != 0.0).count() as f64,
            Loss::Grpo | Loss::Cispo => weights.sum(),
        }
    }

    pub(crate) fn sums(&self, sample: &Sample, logprobs: &Tensor) -> Sums {
        let tensor = |values: &[f32]| Tensor::from_slice(values).to(logprobs.device());
        let zero = || Tensor::zeros([], (Kind::Float, logprobs.device()));
        let mut weights =
            tensor(&sample.targets().map(|at| sample.weights[at]).collect::<Vec<_>>());
        if self.loss == Loss::Gspo {
            weights /= sample.weight();
        }
        let Some(rl) = &sample.reinforcement else {
            let loss = -logprobs.dot(&weights);
            return Sums { loss, sampler_gap: zero(), clipped: zero(), kl: zero() };
        };
        let old_logprobs = rl.old_logprobs.as_deref().map_or_else(|| logprobs.detach(), tensor);
        let gap = &old_logprobs - tensor(&rl.sampler_logprobs);
        let correction = gap.exp().clamp_max(self.clipping.sampler_weight);
        let log_ratio = logprobs - old_logprobs;
        let (advantage, clipping) = (rl.advantage, self.clipping);
        let ratios =
            Ratios { logprobs, log_ratio: &log_ratio, weights: &weights, advantage, clipping };
        let (gain, is_clipped) = match self.loss {
            Loss::Grpo => grpo::gain(ratios),
            Loss::Cispo => cispo::gain(ratios),
            Loss::Gspo => gspo::gain(ratios),
        };
        let clipped = is_clipped.sum(Kind::Float);
        let mut losses = gain * correction * -f64::from(rl.advantage);
        let mut kl = zero();
        if let Some(reference) = &rl.reference_logprobs {
            // An estimate that is never negative. The ratio makes its gradient unbiased too.
            let away = tensor(reference) - logprobs;
            let estimate = (away.expm1() - away) * log_ratio.exp();
            kl = estimate.detach().sum(Kind::Float);
            losses += estimate * self.kl;
        }
        Sums { loss: losses.dot(&weights), sampler_gap: gap.abs().sum(Kind::Float), clipped, kl }
    }
}
