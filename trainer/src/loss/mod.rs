//! The loss: cross-entropy for SFT, and a policy loss with optional KL and entropy terms for RL.
//!
//! The loss of each sample is a sum over its targets. The trainer divides these sums by one divisor
//! for the whole step, so the gradient does not depend on micro-batches or on the number of ranks.

mod cispo;
mod grpo;
mod gspo;
mod ratios;

use arc_model::EntropyUse;
use arc_ops::upload;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tch::{Device, Kind, Tensor};

use self::ratios::{Gain, Ratios};
use crate::sample::{Reinforcement, Sample, count_targets};

pub use self::ratios::Clipping;

/// A release that changes what a loss computes raises this number, so that a stage that resumes
/// under the new release can tell the user. In version 1, a masked token kept most of its gradient
/// under GSPO.
pub const LOSS_VERSION: u64 = 2;

/// The policy loss. Each loss uses a token's probability ratio: its probability under the current
/// policy, divided by its probability before the step's first update.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Loss {
    /// PPO's clipped objective: a token whose ratio has passed its bound gets no gradient.
    #[default]
    Grpo,
    /// Every token keeps its gradient, weighted by its clipped ratio.
    Cispo,
    /// GRPO with one ratio for each episode, the geometric mean of its tokens' ratios. All episodes
    /// have the same weight.
    Gspo,
}

/// What an update minimises. SFT uses the default, under which a sample without a [`Reinforcement`]
/// is trained with plain cross-entropy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LossConfig {
    pub loss: Loss,
    pub clipping: Clipping,
    /// The weight of the KL term, for samples that have reference log-probabilities.
    pub kl: f64,
    /// DPPO's mask: a token gets no policy gradient once its probability has moved more than this
    /// threshold away from the sampler's probability, in the direction of its advantage.
    pub token_mask: Option<f64>,
    /// The entropy bonus: this coefficient times the targets' mean entropy is subtracted from the
    /// loss.
    pub entropy_coef: f64,
}

/// A [`LossConfig`] together with the normalisation for one update. Every micro-batch and every
/// rank uses the same value, so the division of the samples does not change the gradient.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct StepLoss {
    config: LossConfig,
    /// The sum of the samples' losses is divided by this number.
    pub(crate) divisor: f64,
    /// The weight of each target's entropy, before the division by `divisor`.
    entropy_weight: f64,
}

/// Scalar sums over one sample's targets. They stay on the device until the step ends.
pub(crate) struct SampleSums {
    pub(crate) loss: Tensor,
    /// The absolute differences between the sampler's and the trainer's log-probabilities.
    pub(crate) sampler_gap: Tensor,
    /// The number of targets whose ratio was clipped.
    pub(crate) clipped: Tensor,
    /// The estimates of the KL divergence from the reference policy.
    pub(crate) kl: Tensor,
    /// The number of targets that the token mask left out.
    pub(crate) masked: Tensor,
}

impl LossConfig {
    /// Normalises the loss for an update on `samples`, which must be the samples of all ranks.
    pub fn over(self, samples: &[Sample]) -> StepLoss {
        let divisor = self.divisor(samples);
        let entropy_weight = self.entropy_coef * divisor / count_targets(samples).max(1) as f64;
        StepLoss { config: self, divisor, entropy_weight }
    }

    /// The total weight of all targets, or for GSPO the number of samples that have targets.
    fn divisor(&self, samples: &[Sample]) -> f64 {
        let weights = samples.iter().map(Sample::total_weight);
        match self.loss {
            Loss::Gspo => weights.filter(|weight| *weight != 0.0).count() as f64,
            Loss::Grpo | Loss::Cispo => weights.sum(),
        }
    }
}

impl StepLoss {
    /// RL always measures the entropy, and needs its gradient only for an entropy bonus.
    pub(crate) fn entropy_use(&self, samples: &[Sample]) -> EntropyUse {
        let is_rl = samples.iter().any(|sample| sample.reinforcement.is_some());
        if !is_rl {
            EntropyUse::None
        } else if self.entropy_weight == 0.0 {
            EntropyUse::Measured
        } else {
            EntropyUse::Trained
        }
    }

    /// One sample's loss and metrics. `logprobs` and `entropies` are `[targets]`.
    pub(crate) fn sample_sums(
        &self,
        sample: &Sample,
        logprobs: &Tensor,
        entropies: Option<&Tensor>,
    ) -> SampleSums {
        let device = logprobs.device();
        let weights = self.target_weights(sample, device); // [targets]
        match &sample.reinforcement {
            Some(reinforcement) => self.rl_sums(reinforcement, logprobs, entropies, &weights),
            None => SampleSums {
                loss: -logprobs.dot(&weights),
                sampler_gap: zero(device),
                clipped: zero(device),
                kl: zero(device),
                masked: zero(device),
            },
        }
    }

    /// GSPO gives all episodes the same weight, so under GSPO each sample's weights sum to 1.
    fn target_weights(&self, sample: &Sample, device: Device) -> Tensor {
        let weights: Vec<f32> = sample.targets().map(|position| sample.weights[position]).collect();
        let mut weights = to_device(&weights, device);
        if self.config.loss == Loss::Gspo {
            weights /= sample.total_weight();
        }
        weights
    }

    /// Every tensor here is `[targets]` until it is summed.
    fn rl_sums(
        &self,
        reinforcement: &Reinforcement,
        logprobs: &Tensor,
        entropies: Option<&Tensor>,
        weights: &Tensor,
    ) -> SampleSums {
        let device = logprobs.device();
        let clipping = self.config.clipping;
        let advantages = &to_device(&reinforcement.advantages, device);
        let sampler_logprobs = to_device(&reinforcement.sampler_logprobs, device);
        let old_logprobs = match &reinforcement.old_logprobs {
            Some(old_logprobs) => to_device(old_logprobs, device),
            None => logprobs.detach(),
        };

        // Truncated importance sampling corrects for the difference between sampler and trainer.
        let sampler_gap = &old_logprobs - &sampler_logprobs;
        let importance_weight = sampler_gap.exp().clamp_max(clipping.sampler_weight);

        // A masked token still counts in GSPO's ratio of the sequence, but as a constant.
        let log_ratio = logprobs - old_logprobs;
        let is_masked = self.token_mask(logprobs, &sampler_logprobs, advantages);
        let policy_log_ratio = match &is_masked {
            Some(is_masked) => log_ratio.detach().where_self(is_masked, &log_ratio),
            None => log_ratio.shallow_clone(),
        };

        let ratios =
            Ratios { logprobs, log_ratio: &policy_log_ratio, weights, advantages, clipping };
        let Gain { values: gain, is_clipped } = match self.config.loss {
            Loss::Grpo => grpo::gain(ratios),
            Loss::Cispo => cispo::gain(ratios),
            Loss::Gspo => gspo::gain(ratios),
        };
        let mut token_losses = gain * importance_weight * -advantages;

        let mut masked = zero(device);
        if let Some(is_masked) = is_masked {
            token_losses = token_losses.masked_fill(&is_masked, 0.0);
            masked = is_masked.sum(Kind::Float);
        }

        let mut kl = zero(device);
        if let Some(reference_logprobs) = &reinforcement.reference_logprobs {
            let token_kl = kl_estimate(logprobs, to_device(reference_logprobs, device), &log_ratio);
            kl = token_kl.detach().sum(Kind::Float);
            token_losses += token_kl * self.config.kl;
        }

        let entropy_bonus = match entropies {
            Some(entropies) if self.entropy_weight != 0.0 => {
                entropies.sum(Kind::Float) * self.entropy_weight
            }
            _ => zero(device),
        };

        SampleSums {
            sampler_gap: sampler_gap.abs().sum(Kind::Float),
            clipped: is_clipped.sum(Kind::Float),
            loss: token_losses.dot(weights) - entropy_bonus,
            kl,
            masked,
        }
    }

    /// `[targets]` of booleans: the tokens that [`LossConfig::token_mask`] leaves out. `None` if
    /// the mask is switched off. An advantage of 0 has no direction, so its token is never masked.
    fn token_mask(
        &self,
        logprobs: &Tensor,
        sampler_logprobs: &Tensor,
        advantages: &Tensor,
    ) -> Option<Tensor> {
        let threshold = self.config.token_mask?;
        let probability_change = logprobs.detach().exp() - sampler_logprobs.exp();
        Some((probability_change * advantages.sign()).gt(threshold))
    }
}

/// Each target's estimate of the KL divergence from the reference policy. This is the "k3"
/// estimator, `exp(x) - 1 - x`, which is never negative. The probability ratio makes its gradient
/// unbiased too.
fn kl_estimate(logprobs: &Tensor, reference_logprobs: Tensor, log_ratio: &Tensor) -> Tensor {
    let difference = reference_logprobs - logprobs;
    (difference.expm1() - difference) * log_ratio.exp()
}

fn to_device(values: &[f32], device: Device) -> Tensor {
    upload(&Tensor::from_slice(values), device)
}

fn zero(device: Device) -> Tensor {
    Tensor::zeros([], (Kind::Float, device))
}

#[cfg(test)]
mod tests {
    use tch::Tensor;

    use super::{Loss, LossConfig};
    use crate::sample::{Reinforcement, Sample};

    #[test]
    fn a_masked_token_gets_no_gradient_under_any_loss() {
        for loss in [Loss::Grpo, Loss::Cispo, Loss::Gspo] {
            // Every target has probability 0.5. Compared with the sampler, target 1 has risen by
            // 0.3 and target 2 has fallen by 0.3.
            for (advantage, masked_target) in [(1.0, 1), (-1.0, 2)] {
                let sample = Sample {
                    ids: vec![0; 5],
                    weights: vec![0.0, 1.0, 1.0, 1.0, 1.0],
                    reinforcement: Some(Reinforcement {
                        advantages: vec![advantage; 4],
                        sampler_logprobs: [0.5, 0.2, 0.8, 0.5].map(f32::ln).into(),
                        old_logprobs: None,
                        reference_logprobs: None,
                    }),
                };
                let config = LossConfig { loss, token_mask: Some(0.2), ..LossConfig::default() };
                let logprobs = Tensor::from_slice(&[0.5f32.ln(); 4]).set_requires_grad(true);
                let step_loss = config.over(std::slice::from_ref(&sample));
                step_loss.sample_sums(&sample, &logprobs, None).loss.backward();

                let gradient = Vec::<f32>::try_from(logprobs.grad()).unwrap();
                for (target, value) in gradient.into_iter().enumerate() {
                    assert_eq!(value == 0.0, target == masked_target, "{loss:?}, target {target}");
                }
            }
        }
    }

    #[test]
    fn each_token_is_clipped_and_masked_by_the_sign_of_its_own_advantage() {
        // Every target has probability 0.5. The first two had 0.25 before, and the last two had 0.8.
        let earlier: Vec<f32> = [0.25, 0.25, 0.8, 0.8].map(f32::ln).into();
        let now = vec![0.5f32.ln(); 4];
        let gradient = |sampler_logprobs: &Vec<f32>, old_logprobs: &Vec<f32>| {
            let reinforcement = Some(Reinforcement {
                advantages: vec![1.0, -1.0, 1.0, -1.0],
                sampler_logprobs: sampler_logprobs.clone(),
                old_logprobs: Some(old_logprobs.clone()),
                reference_logprobs: None,
            });
            let sample = Sample { ids: vec![0; 5], weights: vec![1.0; 5], reinforcement };
            let config = LossConfig { token_mask: Some(0.2), ..LossConfig::default() };
            let logprobs = Tensor::from_slice(&now).set_requires_grad(true);
            let step_loss = config.over(std::slice::from_ref(&sample));
            step_loss.sample_sums(&sample, &logprobs, None).loss.backward();
            Vec::<f32>::try_from(logprobs.grad()).unwrap()
        };

        let is_zero =
            |gradient: Vec<f32>| Vec::from_iter(gradient.iter().map(|value| *value == 0.0));
        assert_eq!(is_zero(gradient(&now, &earlier)), [true, false, false, true], "clipped");
        assert_eq!(is_zero(gradient(&earlier, &now)), [true, false, false, true], "masked");
    }
}
