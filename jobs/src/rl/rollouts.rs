//! Who samples a step's episodes, and when. The built-in sampler takes turns with training.
//! Servers run ahead of it, by a bounded number of steps.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;
use std::thread::{Scope, ScopedJoinHandle};

use anyhow::Result;
use arc_model::Decoder;
use arc_rollout::CancellationToken;
use arc_servers::{Pool, Version};
use arc_setup::{Servers, Workers};
use arc_trainer::Trainer;

use super::curriculum::Curriculum;
use super::group_sampler::GroupSampler;
use super::groups::Groups;

pub(super) struct Rollouts<'scope, 'env> {
    sampler: GroupSampler<'env>,
    workers: Workers<'env>,
    decoder: &'env Decoder,
    /// The servers, and by how many steps they may be ahead.
    pool: Option<(&'env Pool<'env>, u64)>,
    /// Where adapters are written for them.
    serving: &'env Path,
    scope: &'scope Scope<'scope, 'env>,
    last_step: u64,
    /// What the servers have, and the number of updates that it is the result of.
    newest: Option<(u64, Arc<Version<'env>>)>,
    /// The coming steps, each with the step at whose start its adapter was the present one.
    ahead: VecDeque<(u64, ScopedJoinHandle<'scope, Result<Groups>>)>,
}

/// Runs `work`, which publishes and takes the steps in order, up to `last_step` at most.
pub(super) fn with_rollouts<T>(
    sampler: GroupSampler,
    (workers, decoder): (Workers, &Decoder),
    (servers, serving): (&Servers, &Path),
    last_step: u64,
    work: impl FnOnce(&mut Rollouts) -> Result<T>,
) -> Result<T> {
    let pool = servers.staleness().map(|_| servers.connect()).transpose()?;
    let result = std::thread::scope(|scope| {
        let _cancel = CancelOnDrop(workers.cancellation);
        let (pool, newest, ahead) = (pool.as_ref().zip(servers.staleness()), None, VecDeque::new());
        let mut rollouts =
            Rollouts { sampler, workers, decoder, pool, serving, scope, last_step, newest, ahead };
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

impl<'env> Rollouts<'_, 'env> {
    /// The step's groups, and by how many steps the adapter that played them is out of date.
    pub(super) fn take(
        &mut self,
        step: u64,
        trainer: &Trainer,
        curriculum: &Curriculum,
    ) -> Result<(Groups, u64)> {
        if let Some((since, sampling)) = self.ahead.pop_front() {
            let groups =
                sampling.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            return Ok((groups, step - since));
        }
        let Self { sampler, workers, decoder, .. } = *self;
        let local = workers.sampler(decoder, Some(trainer.adapter()), 1.0);
        let groups = sampler.sample(step, curriculum, |specs, take| {
            local.play(sampler.episodes, specs, None, take)
        })?;
        Ok((groups, 0))
    }

    /// Has the servers sample with the trainer's adapter, from `step` as far ahead as they may.
    pub(super) fn publish(
        &mut self,
        step: u64,
        trainer: &Trainer,
        curriculum: &Curriculum,
    ) -> Result<()> {
        let Self { sampler, workers, pool: Some((pool, staleness)), .. } = *self else {
            return Ok(());
        };
        for coming in step + self.ahead.len() as u64..=self.last_step.min(step + staleness) {
            let (version, curriculum) = (self.version(pool, step, trainer)?, curriculum.clone());
            let sampling = self.scope.spawn(move || {
                sampler.sample(coming, &curriculum, |specs, take| {
                    workers.play(sampler.episodes, &*version, specs, take)
                })
            });
            self.ahead.push_back((step, sampling));
        }
        Ok(())
    }

    /// The trainer's adapter on the servers. It is checked there before any episode uses it.
    fn version(
        &mut self,
        pool: &'env Pool,
        step: u64,
        trainer: &Trainer,
    ) -> Result<Arc<Version<'env>>> {
        if let Some((updates, version)) = self.newest.take()
            && updates == trainer.updates()
        {
            return Ok(Arc::clone(&self.newest.insert((updates, version)).1));
        }
        let (adapter, name) = (trainer.adapter(), self.workers.model.name());
        let version = pool.publish(self.serving, step, |folder| adapter.save(folder, &name))?;
        self.sampler.probe(self.workers.group(self.decoder), adapter, &version, step)?;
        Ok(Arc::clone(&self.newest.insert((trainer.updates(), Arc::new(version))).1))
    }
}
