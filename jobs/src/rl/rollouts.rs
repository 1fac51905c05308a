//! Who samples a step's episodes, and when. The built-in sampler takes turns with training.
//! Servers run ahead of it, by a bounded number of steps.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::{Scope, ScopedJoinHandle};

use anyhow::{Context, Result};
use arc_model::{Adapter, Decoder};
use arc_rollout::CancellationToken;
use arc_servers::Version;
use arc_setup::{Inference, Servers, Workers};
use arc_trainer::Trainer;

use super::curriculum::Curriculum;
use super::group_sampler::GroupSampler;
use super::groups::Groups;

pub(super) struct Rollouts<'scope, 'env, 'job> {
    sampler: GroupSampler<'env>,
    workers: Workers<'env>,
    decoder: &'env Decoder,
    inference: &'env mut dyn Inference<'job>,
    /// By how many steps sampling may be ahead, if it can run beside training.
    staleness: Option<u64>,
    scope: &'scope Scope<'scope, 'env>,
    last_step: u64,
    /// The number of updates that the published adapter is the result of.
    published: Option<u64>,
    ahead: VecDeque<Ahead<'scope, 'job>>,
}

/// A coming step.
struct Ahead<'scope, 'job> {
    /// The step at whose start its adapter was the present one.
    since: u64,
    version: Arc<Version<'job>>,
    sampling: ScopedJoinHandle<'scope, Result<Groups>>,
}

/// Runs `work`, which publishes and takes the steps in order, up to `last_step` at most.
pub(super) fn with_rollouts<T>(
    sampler: GroupSampler,
    (workers, decoder): (Workers, &Decoder),
    inference: &mut dyn Inference,
    last_step: u64,
    work: impl FnOnce(&mut Rollouts) -> Result<T>,
) -> Result<T> {
    let result = std::thread::scope(|scope| {
        let _cancel = CancelOnDrop(workers.cancellation);
        let (staleness, published, ahead) =
            (Servers::of(workers).staleness(), None, VecDeque::new());
        let mut rollouts = Rollouts {
            sampler,
            workers,
            decoder,
            inference,
            staleness,
            scope,
            last_step,
            published,
            ahead,
        };
        work(&mut rollouts)
    });
    workers.cancellation.reset();
    result
}

/// A failure must not wait for the episodes of steps that will never be taken.
struct CancelOnDrop<'a>(&'a CancellationToken);

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        self.0.cancel(None);
    }
}

impl Rollouts<'_, '_, '_> {
    /// The step's groups, and by how many steps the adapter that played them is out of date.
    pub(super) fn take(
        &mut self,
        step: u64,
        trainer: &Trainer,
        curriculum: &Curriculum,
    ) -> Result<(Groups, u64)> {
        if let Some(Ahead { since, version, sampling }) = self.ahead.pop_front() {
            let groups =
                sampling.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            // A server that got the adapter late has played without a probe.
            let late = version.take_unprobed();
            if let Some(folder) = version.folder().filter(|_| !late.is_empty()) {
                let (adapter, workers) =
                    (Adapter::load(folder, self.decoder)?, self.workers.group(self.decoder));
                self.sampler.probe(workers, &adapter, (&version, late), step)?;
            }
            return Ok((groups, step - since));
        }
        let Self { sampler, workers, ref mut inference, .. } = *self;
        inference.publish(step, Some(trainer.adapter()))?;
        let groups = sampler.sample(step, curriculum, |specs, take| {
            workers.play_student(sampler.episodes, (&mut **inference, None), specs, take)
        })?;
        inference.sleep()?;
        Ok((groups, 0))
    }

    /// Has servers sample with the trainer's adapter, from `step` as far ahead as they may.
    pub(super) fn publish(
        &mut self,
        step: u64,
        trainer: &Trainer,
        curriculum: &Curriculum,
    ) -> Result<()> {
        let Self { sampler, workers, staleness: Some(staleness), .. } = *self else {
            return Ok(());
        };
        for coming in step + self.ahead.len() as u64..=self.last_step.min(step + staleness) {
            let is_new = self.published.replace(trainer.updates()) != Some(trainer.updates());
            if is_new {
                self.inference.publish(step, Some(trainer.adapter()))?;
            }
            let version = self.inference.in_background().context("nothing can sample ahead")?;
            if is_new {
                let servers = (&*version, version.take_unprobed());
                sampler.probe(workers.group(self.decoder), trainer.adapter(), servers, step)?;
            }
            let (curriculum, policy) = (curriculum.clone(), Arc::clone(&version));
            let sampling = self.scope.spawn(move || {
                sampler.sample(coming, &curriculum, |specs, take| {
                    workers.play(sampler.episodes, &*policy, specs, take)
                })
            });
            self.ahead.push_back(Ahead { since: step, version, sampling });
        }
        Ok(())
    }
}
