//! Turns a step's groups into optimiser updates: it computes the log-probabilities that the loss
//! needs, applies the sequence mask, and checks that the sampler matches the trainer.

use std::collections::HashMap;

use anyhow::Result;
use arc_data::files::failure;
use arc_model::Adapter;
use arc_settings::RlSettings;
use arc_trainer::ranks::{RankModels, WorkerGroup};
use arc_trainer::{Loss, LossConfig, Reinforcement, Sample, Trainer, Update};

use super::distillation::{Teacher, add_advantages};
use super::entropy_floor::EntropyFloor;
use super::groups::{Batch, Groups};
use super::inputs::RlInputs;
use super::updates::Updates;
use crate::job::Job;
use crate::loading::worker_group;

pub(super) struct Learner<'a> {
    pub(super) workers: WorkerGroup<'a>,
    pub(super) settings: &'a RlSettings,
    /// The reference policy of the KL term, if there is such a term: the adapter that RL started from.
    pub(super) reference: Option<Adapter>,
    pub(super) teacher: Option<Teacher<'a>>,
    /// Whether an episode can span several contexts, as it does after a summary. Each context is a
    /// segment, and a sample of its own.
    pub(super) has_segments: bool,
}

impl<'a> Learner<'a> {
    pub(super) fn new(job: &'a Job, models: &'a RankModels, inputs: &'a RlInputs) -> Result<Self> {
        let settings = &job.config.rl;
        let decoder = &models.student;
        let teacher = inputs.teacher.as_ref().map(|teacher| teacher.load(job, models));
        Ok(Self {
            workers: worker_group(job, decoder),
            settings,
            reference: if settings.kl > 0.0 { Some(inputs.start.load(decoder)?) } else { None },
            teacher: teacher.transpose()?,
            has_segments: job.config.has_segments(),
        })
    }

    /// Divides the groups that teach into at most `rl.updates` mini-batches.
    pub(super) fn batches(&self, groups: &Groups) -> Vec<Batch> {
        let episodes_weigh_alike = self.computes_gspo_as_grpo();
        groups.batches(self.settings.updates, episodes_weigh_alike)
    }

    /// Whether GSPO is computed as GRPO in which each episode's token weights add up to 1.
    ///
    /// GSPO averages over an episode, but the trainer averages over a sample, which is one segment.
    /// The config therefore allows GSPO with segments only at `rl.updates = 1`. Every importance ratio
    /// is then 1, and the two losses are equal.
    fn computes_gspo_as_grpo(&self) -> bool {
        self.has_segments && self.settings.loss == Loss::Gspo
    }

    /// Makes one update for each batch.
    pub(super) fn update(
        &self,
        trainer: &mut Trainer,
        batches: Vec<Batch>,
        learning_rate: f64,
        entropy_floor: &mut EntropyFloor,
    ) -> Result<Updates> {
        if batches.len() <= 1 {
            return self.update_in_turn(trainer, batches, learning_rate, entropy_floor);
        }
        // A failure undoes the step's earlier updates, so that the last whole step can be saved.
        trainer.all_or_nothing(|trainer| {
            self.update_in_turn(trainer, batches, learning_rate, entropy_floor)
        })
    }

    fn update_in_turn(
        &self,
        trainer: &mut Trainer,
        mut batches: Vec<Batch>,
        learning_rate: f64,
        entropy_floor: &mut EntropyFloor,
    ) -> Result<Updates> {
        // The importance ratio is to the policy before the step. The first update's own forward pass
        // gives those log-probabilities, but the sequence mask and a teacher need them before that
        // pass.
        let sequence_mask = self.settings.mask.sequence;
        let skipped = if sequence_mask.is_some() || self.teacher.is_some() { 0 } else { 1 };
        for batch in batches.iter_mut().skip(skipped) {
            self.store_logprobs(trainer.adapter(), &mut batch.samples, |rl| &mut rl.old_logprobs)?;
        }

        let mut updates = Updates::default();
        for mut batch in batches {
            if let Some(teacher) = &self.teacher {
                let logprobs = teacher.logprobs(self.workers, &batch.samples)?;
                let weight = self.settings.distill.weight;
                updates.add_teacher_kl(add_advantages(&mut batch.samples, &logprobs, weight));
            }
            let masked_episodes = match sequence_mask {
                Some(max_ratio) => mask_episodes(&mut batch, max_ratio),
                None => 0,
            };
            if let Some(reference) = &self.reference {
                self.store_logprobs(reference, &mut batch.samples, |rl| {
                    &mut rl.reference_logprobs
                })?;
            }

            let entropy_coef = entropy_floor.coef();
            let loss = self.loss_config(entropy_coef);
            let (update, scores) = self.workers.forward_backward(trainer, &batch.samples, loss)?;
            self.check_sampler_gap(&update)?;
            trainer.apply(&update, learning_rate);

            let total_entropy: f64 = scores.iter().map(|sample| sample.entropy).sum();
            let mean_entropy = total_entropy / update.trained_tokens.max(1) as f64;
            entropy_floor.observe(mean_entropy, &self.settings.entropy);
            updates.add(update, batch, scores, masked_episodes, entropy_coef);
        }
        Ok(updates)
    }

    fn loss_config(&self, entropy_coef: f64) -> LossConfig {
        let settings = self.settings;
        LossConfig {
            loss: if self.computes_gspo_as_grpo() { Loss::Grpo } else { settings.loss },
            clipping: settings.clip,
            kl: settings.kl,
            token_mask: Some(settings.mask.token),
            entropy_coef,
        }
    }

    /// Computes the log-probabilities of the samples' trained tokens under `adapter`, and stores them
    /// in `field` of each sample.
    fn store_logprobs(
        &self,
        adapter: &Adapter,
        samples: &mut [Sample],
        field: fn(&mut Reinforcement) -> &mut Option<Vec<f32>>,
    ) -> Result<()> {
        let logprobs = self.workers.logprobs(Some(adapter), samples)?;
        let reinforcements = samples.iter_mut().flat_map(|sample| &mut sample.reinforcement);
        for (reinforcement, logprobs) in reinforcements.zip(logprobs) {
            *field(reinforcement) = Some(logprobs);
        }
        Ok(())
    }

    fn check_sampler_gap(&self, update: &Update) -> Result<()> {
        let gap = update.sampler_gap;
        if gap > self.settings.max_sampler_gap || gap.is_nan() {
            let message = format!(
                "the episodes do not come from the model that is trained: their log-probabilities \
                 differ from the trainer's by {gap:.2} a token, more than `rl.max_sampler_gap`"
            );
            let hint = "check the servers' model; if it is right, lower the staleness or the learning rate";
            return Err(failure(message, hint));
        }
        Ok(())
    }
}

/// Sequence-level masked importance sampling (`rl.mask.sequence`). Returns the number of masked episodes.
///
/// An episode's advantages are set to 0 if its probability under the trainer, over all its
/// segments, is more than `max_ratio` times that under the sampler. Its tokens stay in the loss's
/// divisor.
pub(super) fn mask_episodes(batch: &mut Batch, max_ratio: f64) -> usize {
    let mut log_ratios = HashMap::<_, f64>::new();
    let reinforcements = batch.samples.iter().flat_map(|sample| &sample.reinforcement);
    for (reinforcement, episode) in reinforcements.zip(&batch.episodes) {
        let trainer_logprobs = reinforcement.old_logprobs.iter().flatten();
        let pairs = trainer_logprobs.zip(&reinforcement.sampler_logprobs);
        let log_ratio: f64 = pairs.map(|(trainer, sampler)| f64::from(trainer - sampler)).sum();
        *log_ratios.entry(episode).or_default() += log_ratio;
    }
    log_ratios.retain(|_, log_ratio| *log_ratio > max_ratio.ln());

    let reinforcements = batch.samples.iter_mut().flat_map(|sample| &mut sample.reinforcement);
    for (reinforcement, episode) in reinforcements.zip(&batch.episodes) {
        if log_ratios.contains_key(episode) {
            reinforcement.advantages.fill(0.0);
        }
    }
    log_ratios.len()
}
