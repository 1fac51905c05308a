//! The loss of one sample's targets, summed. The trainer divides by the whole step's divisor.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;
use tch::{Kind, Tensor};

use crate::sample::Sample;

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
        let ratio = match self.loss {
            Loss::Gspo => log_ratio.dot(&weights).exp().expand_as(logprobs),
            Loss::Grpo | Loss::Cispo => log_ratio.exp(),
        };
        let (low, high) = self.bounds();
        let bounded = match self.loss {
            Loss::Cispo => ratio.detach().clamp(low, high),
            // min(ratio * A, clip(ratio) * A): only one bound can act, and A's sign says which.
            _ if rl.advantage > 0.0 => ratio.clamp_max(high),
            _ => ratio.clamp_min(low),
        };
        let clipped = bounded.ne_tensor(&ratio).sum(Kind::Float);
        let gain = if self.loss == Loss::Cispo { bounded * logprobs } else { bounded };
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

    fn bounds(&self) -> (f64, f64) {
        let (low, high) = match self.loss {
            Loss::Grpo => (0.2, 0.28),
            Loss::Cispo => (1.0, 4.0),
            Loss::Gspo => (3e-4, 4e-4),
        };
        (1.0 - self.clipping.low.unwrap_or(low), 1.0 + self.clipping.high.unwrap_or(high))
    }
}
