//! Collects the metrics of a step's updates.

use std::collections::HashSet;

use anyhow::Result;
use arc_model::Adapter;
use arc_trainer::ranks::WorkerGroup;
use arc_trainer::{Sample, TargetScores, Update};
use serde_json::{Value, json};

use super::groups::Batch;

/// Every eighth sample is scored again after the step, for `update_kl`. A forward pass costs about a
/// third of an update, so this adds about 4%.
const RESCORE_EVERY: usize = 8;

#[derive(Default)]
pub(super) struct Updates {
    all: Vec<Update>,
    /// For each trained token, the distance between the trainer's and the sampler's log-probability.
    sampler_gaps: Vec<f32>,
    episodes: usize,
    masked_episodes: usize,
    masked_tokens: usize,
    /// The sum over all trained tokens.
    entropy_sum: f64,
    /// The sum, over all trained tokens, of the coefficient that the entropy bonus had.
    entropy_coef_sum: f64,
    /// The samples that will be scored again.
    kl_samples: Vec<Sample>,
    /// The log-probabilities of the trained tokens of `kl_samples` before the step.
    kl_logprobs_before: Vec<f32>,
}

impl Updates {
    /// Adds one update. `scores` has an entry for each sample of `batch`.
    pub(super) fn add(
        &mut self,
        update: Update,
        batch: Batch,
        scores: Vec<TargetScores>,
        masked_episodes: usize,
        entropy_coef: f64,
    ) {
        self.all.push(update);
        self.episodes += batch.episodes.iter().collect::<HashSet<_>>().len();
        self.masked_episodes += masked_episodes;
        self.entropy_coef_sum += entropy_coef * update.trained_tokens as f64;

        for (index, (sample, scores)) in batch.samples.into_iter().zip(scores).enumerate() {
            let Some(reinforcement) = &sample.reinforcement else { continue };
            let before_step = reinforcement.old_logprobs.as_ref().unwrap_or(&scores.logprobs);
            let pairs = before_step.iter().zip(&reinforcement.sampler_logprobs);
            self.sampler_gaps.extend(pairs.map(|(trainer, sampler)| (trainer - sampler).abs()));
            self.masked_tokens += scores.masked;
            self.entropy_sum += scores.entropy;

            if index % RESCORE_EVERY == 0 {
                self.kl_logprobs_before.extend(before_step);
                self.kl_samples.push(sample);
            }
        }
    }

    /// The metrics as a JSON object. Each update counts in proportion to its trained tokens.
    pub(super) fn figures(&mut self) -> Value {
        let mut figures = json!(Update::mean(&self.all));
        if self.sampler_gaps.is_empty() {
            return figures;
        }

        let tokens = self.sampler_gaps.len() as f64;
        let p95_index = (0.95 * (tokens - 1.0)).round() as usize;
        let (_, p95, _) = self.sampler_gaps.select_nth_unstable_by(p95_index, f32::total_cmp);

        figures["sampler_gap_p95"] = f64::from(*p95).into();
        figures["masked_tokens"] = (self.masked_tokens as f64 / tokens).into();
        figures["masked_episodes"] = (self.masked_episodes as f64 / self.episodes as f64).into();
        figures["policy_entropy"] = (self.entropy_sum / tokens).into();
        figures["entropy_coef"] = (self.entropy_coef_sum / tokens).into();
        figures
    }

    /// How far the updates have moved the policy: the k3 estimate of the KL divergence per token, from
    /// the policy before the step to `adapter`. `None` if the step made no update.
    pub(super) fn kl(&self, workers: WorkerGroup, adapter: &Adapter) -> Result<Option<f64>> {
        if self.kl_logprobs_before.is_empty() {
            return Ok(None);
        }
        let logprobs_after = workers.logprobs(Some(adapter), &self.kl_samples)?.concat();

        let pairs = logprobs_after.iter().zip(&self.kl_logprobs_before);
        let log_ratios = pairs.map(|(after, before)| f64::from(after - before));
        let total: f64 = log_ratios.map(|log_ratio| log_ratio.exp_m1() - log_ratio).sum();
        Ok(Some(total / logprobs_after.len() as f64))
    }
}
