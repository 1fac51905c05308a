//! From a step's samples to its updates.

use anyhow::{Result, ensure};
use arc_model::Adapter;
use arc_ranks::WorkerGroup;
use arc_settings::RlSettings;
use arc_trainer::{Loss, Objective, Reinforcement, Sample, Trainer, Update};

use super::groups::Groups;

pub(super) struct Learner<'a> {
    pub(super) workers: WorkerGroup<'a>,
    pub(super) settings: &'a RlSettings,
    /// The adapter that RL started from, if a KL term needs it.
    pub(super) reference: Option<Adapter>,
    /// An episode can be several samples.
    pub(super) has_segments: bool,
}

impl Learner<'_> {
    pub(super) fn batches(&self, groups: &Groups) -> Vec<Vec<Sample>> {
        groups.batches(self.settings.updates, self.has_gspo_across_segments())
    }

    /// GSPO's mean is over an episode, and the trainer's over a sample. In a step's only update every
    /// ratio is 1, and GSPO is then exactly GRPO with each episode's weights adding up to 1.
    fn has_gspo_across_segments(&self) -> bool {
        self.has_segments && self.settings.loss == Loss::Gspo
    }

    /// One update for each batch. Returns their figures, averaged by trained tokens.
    pub(super) fn update(
        &self,
        trainer: &mut Trainer,
        batches: Vec<Vec<Sample>>,
        rate: f64,
    ) -> Result<Update> {
        match batches.len() {
            0 | 1 => self.in_turn(trainer, batches, rate),
            // After a failure, the last whole step can then still be saved.
            _ => trainer.all_or_nothing(|trainer| self.in_turn(trainer, batches, rate)),
        }
    }

    fn in_turn(
        &self,
        trainer: &mut Trainer,
        mut batches: Vec<Vec<Sample>>,
        rate: f64,
    ) -> Result<Update> {
        let RlSettings { loss, clip, kl, max_sampler_gap, .. } = *self.settings;
        let loss = if self.has_gspo_across_segments() { Loss::Grpo } else { loss };
        // The ratio is to the policy before the step. For the first batch, that is the present one.
        for batch in batches.iter_mut().skip(1) {
            self.score(trainer.adapter(), batch, |rl| &mut rl.old_logprobs)?;
        }
        let mut updates = Vec::new();
        for batch in &mut batches {
            if let Some(reference) = &self.reference {
                self.score(reference, batch, |rl| &mut rl.reference_logprobs)?;
            }
            let update =
                self.workers.measure(trainer, batch, Objective { loss, clipping: clip, kl })?;
            ensure!(
                update.sampler_gap <= max_sampler_gap,
                "the episodes do not come from the model that is trained: their log-probabilities \
                 differ from the trainer's by {:.2} a token, more than `rl.max_sampler_gap`\n\
                 hint: check the servers' model; if it is right, lower `servers.staleness` or the \
                 learning rate",
                update.sampler_gap
            );
            trainer.apply(&update, rate);
            updates.push(update);
        }
        Ok(Update::mean(&updates))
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
