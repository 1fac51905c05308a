//! The metrics of a step's updates.

use std::collections::HashSet;

use anyhow::Result;
use arc_model::Adapter;
use arc_trainer::ranks::WorkerGroup;
use arc_trainer::{Sample, TargetScores, Update};
use serde_json::{Value, json};

use super::groups::Batch;

/// One sample in so many is scored again after the step. A forward pass is about a third of an
/// update, so that adds some 4%.
const RESCORED: usize = 8;

#[derive(Default)]
pub(super) struct Updates {
    all: Vec<Update>,
    gaps: Vec<f32>,
    episodes: usize,
    masked_episodes: usize,
    /// Sums over the targets.
    masked_tokens: usize,
    entropy: f64,
    entropy_coef: f64,
    /// Some samples, and their targets' log-probabilities before the step.
    rescored: Vec<Sample>,
    before: Vec<f32>,
}

impl Updates {
    pub(super) fn add(
        &mut self,
        update: Update,
        (batch, scores): (Batch, Vec<TargetScores>),
        masked_episodes: usize,
        entropy_coef: f64,
    ) {
        self.all.push(update);
        self.episodes += batch.episodes.iter().collect::<HashSet<_>>().len();
        self.masked_episodes += masked_episodes;
        self.entropy_coef += entropy_coef * update.trained_tokens as f64;
        for (index, (sample, scores)) in batch.samples.into_iter().zip(scores).enumerate() {
            let Some(rl) = &sample.reinforcement else { continue };
            let before = rl.old_logprobs.as_ref().unwrap_or(&scores.logprobs);
            self.gaps.extend(before.iter().zip(&rl.sampler_logprobs).map(|(a, b)| (a - b).abs()));
            self.masked_tokens += scores.masked;
            self.entropy += scores.entropy;
            if index % RESCORED == 0 {
                self.before.extend(before);
                self.rescored.push(sample);
            }
        }
    }

    /// Averaged by trained tokens.
    pub(super) fn figures(&mut self) -> Value {
        let mut figures = json!(Update::mean(&self.all));
        let Some(last) = self.gaps.len().checked_sub(1) else { return figures };
        let tokens = self.gaps.len() as f64;
        let place = (0.95 * last as f64).round() as usize;
        let (_, p95, _) = self.gaps.select_nth_unstable_by(place, f32::total_cmp);
        for (key, value) in [
            ("sampler_gap_p95", f64::from(*p95)),
            ("masked_tokens", self.masked_tokens as f64 / tokens),
            ("masked_episodes", self.masked_episodes as f64 / self.episodes as f64),
            ("policy_entropy", self.entropy / tokens),
            ("entropy_coef", self.entropy_coef / tokens),
        ] {
            figures[key] = value.into();
        }
        figures
    }

    /// How far they moved the policy: an estimate of the KL divergence a token, to `adapter`.
    pub(super) fn kl(&self, workers: WorkerGroup, adapter: &Adapter) -> Result<Option<f64>> {
        if self.before.is_empty() {
            return Ok(None);
        }
        let after = workers.logprobs(Some(adapter), &self.rescored)?.concat();
        let changes =
            after.iter().zip(&self.before).map(|(after, before)| f64::from(after - before));
        Ok(Some(changes.map(|change| change.exp_m1() - change).sum::<f64>() / after.len() as f64))
    }
}
