//! The loss of one sample's targets, summed. The trainer divides by the whole step's divisor.

mod cispo;
mod grpo;
mod gspo;
mod ratios;

use arc_model::EntropyUse;
use arc_ops::upload;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tch::{Kind, Tensor};

use self::ratios::Ratios;
use crate::sample::Sample;

pub use self::ratios::Clipping;

/// Raised by a release that changes what a loss computes, so that a stage which goes on under
/// it can say so. In version 1, a masked token kept most of its gradient under GSPO.
pub const LOSS_VERSION: u64 = 2;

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

/// What an update minimises. Under the default, samples without a reinforcement are imitated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LossConfig {
    pub loss: Loss,
    pub clipping: Clipping,
    /// The weight of the KL term, for samples that have reference log-probabilities.
    pub kl: f64,
    /// DPPO: a token gets no policy gradient once its probability is further than this from the
    /// sampler's, in the direction of its advantage.
    pub token_mask: Option<f64>,
    /// So many times the targets' mean entropy is taken off the loss.
    pub entropy_coef: f64,
}

/// The loss of one update. It is the same for any share of the samples, so that no division of
/// them changes the gradient.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct StepLoss {
    config: LossConfig,
    pub(crate) divisor: f64,
    /// Of each target's entropy, before the division.
    entropy_weight: f64,
}

/// Sums over a sample's targets. They stay on the device until the step ends.
pub(crate) struct Sums {
    pub(crate) loss: Tensor,
    /// Of the absolute difference between the sampler's and the trainer's log-probabilities.
    pub(crate) sampler_gap: Tensor,
    pub(crate) clipped: Tensor,
    pub(crate) kl: Tensor,
    pub(crate) masked: Tensor,
}

impl LossConfig {
    /// For an update on all of `samples`.
    pub fn over(self, samples: &[Sample]) -> StepLoss {
        let divisor = self.divisor(samples);
        let targets: usize = samples.iter().map(|sample| sample.targets().count()).sum();
        let entropy_weight = self.entropy_coef * divisor / targets.max(1) as f64;
        StepLoss { config: self, divisor, entropy_weight }
    }

    /// The weight of all the targets, or for GSPO the number of episodes that have any.
    fn divisor(&self, samples: &[Sample]) -> f64 {
        let weights = samples.iter().map(Sample::weight);
        match self.loss {
            Loss::Gspo => weights.filter(|weight| *weight != 0.0).count() as f64,
            Loss::Grpo | Loss::Cispo => weights.sum(),
        }
    }
}

impl StepLoss {
    pub(crate) fn entropy_use(&self, samples: &[Sample]) -> EntropyUse {
        match samples.iter().any(|sample| sample.reinforcement.is_some()) {
            false => EntropyUse::None,
            true if self.entropy_weight == 0.0 => EntropyUse::Measured,
            true => EntropyUse::Trained,
        }
    }

    pub(crate) fn sums(
        &self,
        sample: &Sample,
        logprobs: &Tensor,
        entropies: Option<&Tensor>,
    ) -> Sums {
        let LossConfig { loss, clipping, kl: kl_weight, token_mask, .. } = self.config;
        let tensor = |values: &[f32]| upload(&Tensor::from_slice(values), logprobs.device());
        let zero = || Tensor::zeros([], (Kind::Float, logprobs.device()));
        let mut weights =
            tensor(&sample.targets().map(|at| sample.weights[at]).collect::<Vec<_>>());
        if loss == Loss::Gspo {
            weights /= sample.weight();
        }
        let Some(rl) = &sample.reinforcement else {
            let loss = -logprobs.dot(&weights);
            return Sums { loss, sampler_gap: zero(), clipped: zero(), kl: zero(), masked: zero() };
        };
        let (advantage, sampler_logprobs) = (rl.advantage, tensor(&rl.sampler_logprobs));
        let old_logprobs = rl.old_logprobs.as_deref().map_or_else(|| logprobs.detach(), tensor);
        let gap = &old_logprobs - &sampler_logprobs;
        let correction = gap.exp().clamp_max(clipping.sampler_weight);
        let log_ratio = logprobs - old_logprobs;
        let is_masked = token_mask.filter(|_| advantage != 0.0).map(|most| {
            let moved = logprobs.detach().exp() - sampler_logprobs.exp();
            (moved * f64::from(advantage.signum())).gt(most)
        });
        // A masked token still counts in GSPO's ratio of the sequence, but as a constant.
        let policy_ratio = match &is_masked {
            Some(is_masked) => log_ratio.detach().where_self(is_masked, &log_ratio),
            None => log_ratio.shallow_clone(),
        };
        let ratios =
            Ratios { logprobs, log_ratio: &policy_ratio, weights: &weights, advantage, clipping };
        let (gain, is_clipped) = match loss {
            Loss::Grpo => grpo::gain(ratios),
            Loss::Cispo => cispo::gain(ratios),
            Loss::Gspo => gspo::gain(ratios),
        };
        let mut losses = gain * correction * -f64::from(advantage);
        let (mut kl, mut masked) = (zero(), zero());
        if let Some(is_masked) = is_masked {
            losses = losses.masked_fill(&is_masked, 0.0);
            masked = is_masked.sum(Kind::Float);
        }
        if let Some(reference) = &rl.reference_logprobs {
            // An estimate that is never negative. The ratio makes its gradient unbiased too.
            let away = tensor(reference) - logprobs;
            let estimate = (away.expm1() - away) * log_ratio.exp();
            kl = estimate.detach().sum(Kind::Float);
            losses += estimate * kl_weight;
        }
        let entropies = entropies.filter(|_| self.entropy_weight != 0.0);
        let bonus = entropies.map_or_else(zero, |all| all.sum(Kind::Float) * self.entropy_weight);
        let (sampler_gap, clipped) = (gap.abs().sum(Kind::Float), is_clipped.sum(Kind::Float));
        Sums { loss: losses.dot(&weights) - bonus, sampler_gap, clipped, kl, masked }
    }
}

#[cfg(test)]
mod tests {
    use tch::Tensor;

    use super::{Loss, LossConfig};
    use crate::sample::{Reinforcement, Sample};

    #[test]
    fn a_masked_token_gets_no_gradient_under_any_loss() {
        for loss in [Loss::Grpo, Loss::Cispo, Loss::Gspo] {
            // The second target has moved by 0.3 from the sampler's probability, and the third back.
            for (advantage, masked) in [(1.0, 1), (-1.0, 2)] {
                let sample = Sample {
                    ids: vec![0; 5],
                    weights: vec![0.0, 1.0, 1.0, 1.0, 1.0],
                    reinforcement: Some(Reinforcement {
                        advantage,
                        sampler_logprobs: [0.5, 0.2, 0.8, 0.5].map(f32::ln).into(),
                        old_logprobs: None,
                        reference_logprobs: None,
                    }),
                };
                let config = LossConfig { loss, token_mask: Some(0.2), ..LossConfig::default() };
                let logprobs = Tensor::from_slice(&[0.5f32.ln(); 4]).set_requires_grad(true);
                let step = config.over(std::slice::from_ref(&sample));
                step.sums(&sample, &logprobs, None).loss.backward();

                let gradient = Vec::<f32>::try_from(logprobs.grad()).unwrap();
                for (at, value) in gradient.into_iter().enumerate() {
                    assert_eq!(value == 0.0, at == masked, "{loss:?}, target {at}");
                }
            }
        }
    }
}
