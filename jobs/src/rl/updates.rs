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
    /// The sum, over all trained tokens, of the student's log-probability minus the teacher's.
    teacher_kl_sum: Option<f64>,
    /// The samples that will be scored again.
    kl_samples: Vec<Sample>,
    /// The log-probabilities of the trained tokens of `kl_samples` before the step.
    kl_logprobs_before: Vec<f32>,
}

impl Updates {
    /// What the progress bar shows of the updates, after its figures of the episodes.
    pub(super) fn summary(&self) -> String {
        let tokens = self.sampler_gaps.len().max(1) as f64;
        let describe = |sum: f64| format!(", teacher KL {:.3}", sum / tokens);
        self.teacher_kl_sum.map(describe).unwrap_or_default()
    }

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

    /// Adds one batch's part of `teacher_kl`, as a sum over its tokens.
    pub(super) fn add_teacher_kl(&mut self, sum: f64) {
        *self.teacher_kl_sum.get_or_insert(0.0) += sum;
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
        if let Some(sum) = self.teacher_kl_sum {
            figures["teacher_kl"] = (sum / tokens).into();
        }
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
