//! From a step's samples to its updates.

use arc_data::files::failure;
use std::collections::HashMap;

use anyhow::Result;
use arc_model::{Adapter, Decoder};
use arc_settings::RlSettings;
use arc_trainer::ranks::WorkerGroup;
use arc_trainer::{Loss, LossConfig, Reinforcement, Sample, Trainer};

use super::entropy_floor::EntropyFloor;
use super::groups::{Batch, Groups};
use super::updates::Updates;
use crate::first_adapter::FirstAdapter;
use crate::job::Job;
use crate::loading::worker_group;

pub(super) struct Learner<'a> {
    pub(super) workers: WorkerGroup<'a>,
    pub(super) settings: &'a RlSettings,
    /// The adapter that RL started from, if a KL term needs it.
    pub(super) reference: Option<Adapter>,
    /// An episode can be several samples.
    pub(super) has_segments: bool,
}

impl<'a> Learner<'a> {
    pub(super) fn new(job: &'a Job, decoder: &'a Decoder, start: &FirstAdapter) -> Result<Self> {
        let settings = &job.config.rl;
        Ok(Self {
            workers: worker_group(job, decoder),
            settings,
            reference: if settings.kl > 0.0 { Some(start.load(decoder)?) } else { None },
            has_segments: job.config.has_segments(),
        })
    }

    pub(super) fn batches(&self, groups: &Groups) -> Vec<Batch> {
        groups.batches(self.settings.updates, self.has_gspo_across_segments())
    }

    /// GSPO's mean is over an episode, and the trainer's over a sample. In a step's only update every
    /// ratio is 1, and GSPO is then exactly GRPO with each episode's weights adding up to 1.
    fn has_gspo_across_segments(&self) -> bool {
        self.has_segments && self.settings.loss == Loss::Gspo
    }

    /// One update for each batch.
    pub(super) fn update(
        &self,
        trainer: &mut Trainer,
        batches: Vec<Batch>,
        rate: f64,
        floor: &mut EntropyFloor,
    ) -> Result<Updates> {
        match batches.len() {
            0 | 1 => self.in_turn(trainer, batches, rate, floor),
            // After a failure, the last whole step can then still be saved.
            _ => trainer.all_or_nothing(|trainer| self.in_turn(trainer, batches, rate, floor)),
        }
    }

    fn in_turn(
        &self,
        trainer: &mut Trainer,
        mut batches: Vec<Batch>,
        rate: f64,
        floor: &mut EntropyFloor,
    ) -> Result<Updates> {
        let RlSettings { loss, clip, kl, mask, entropy, max_sampler_gap, .. } = *self.settings;
        let loss = if self.has_gspo_across_segments() { Loss::Grpo } else { loss };
        let mut config = LossConfig {
            loss,
            clipping: clip,
            kl,
            token_mask: Some(mask.token),
            entropy_coef: 0.0,
        };
        // The ratio is to the policy before the step. For the first batch, that is the present one.
        for batch in batches.iter_mut().skip(usize::from(mask.sequence.is_none())) {
            self.score(trainer.adapter(), &mut batch.samples, |rl| &mut rl.old_logprobs)?;
        }
        let mut updates = Updates::default();
        for mut batch in batches {
            let masked = mask.sequence.map_or(0, |most| mask_episodes(&mut batch, most));
            if let Some(reference) = &self.reference {
                self.score(reference, &mut batch.samples, |rl| &mut rl.reference_logprobs)?;
            }
            config.entropy_coef = floor.coef();
            let (update, scores) =
                self.workers.forward_backward(trainer, &batch.samples, config)?;
            if update.sampler_gap > max_sampler_gap || update.sampler_gap.is_nan() {
                let message = format!(
                    "the episodes do not come from the model that is trained: their log-probabilities \
                     differ from the trainer's by {:.2} a token, more than `rl.max_sampler_gap`",
                    update.sampler_gap
                );
                let hint = "check the servers' model; if it is right, lower the staleness or the \
                    learning rate";
                return Err(failure(message, hint));
            }
            trainer.apply(&update, rate);
            let sum: f64 = scores.iter().map(|own| own.entropy).sum();
            floor.observe(sum / update.trained_tokens.max(1) as f64, &entropy);
            updates.add(update, (batch, scores), masked, config.entropy_coef);
        }
        Ok(updates)
    }

    fn score(
        &self,
        adapter: &Adapter,
        batch: &mut [Sample],
        field: fn(&mut Reinforcement) -> &mut Option<Vec<f32>>,
    ) -> Result<()> {
        let lists = self.workers.logprobs(Some(adapter), batch)?;
        for (rl, list) in batch.iter_mut().flat_map(|sample| &mut sample.reinforcement).zip(lists) {
            *field(rl) = Some(list);
        }
        Ok(())
    }
}

/// Takes the advantage from each episode whose probability, over all its segments, is more than
/// `most` times the sampler's. Its tokens stay in the loss's divisor. Returns how many there are.
pub(super) fn mask_episodes(Batch { samples, episodes }: &mut Batch, most: f64) -> usize {
    let mut log_weights = HashMap::<_, f64>::new();
    for (rl, episode) in samples.iter().flat_map(|sample| &sample.reinforcement).zip(&*episodes) {
        let pairs = rl.old_logprobs.iter().flatten().zip(&rl.sampler_logprobs);
        *log_weights.entry(episode).or_default() +=
            pairs.map(|(a, b)| f64::from(a - b)).sum::<f64>();
    }
    log_weights.retain(|_, sum| *sum > most.ln());
    for (rl, episode) in
        samples.iter_mut().flat_map(|sample| &mut sample.reinforcement).zip(&*episodes)
    {
        if log_weights.contains_key(episode) {
            rl.advantage = 0.0;
        }
    }
    log_weights.len()
}
