//! Who samples a step's episodes, and when. The built-in sampler takes turns with training.
//! Servers run ahead of it, by a bounded number of steps.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::{Scope, ScopedJoinHandle};

use anyhow::Result;
use arc_ranks::WorkerGroup;
use arc_rollout::CancellationToken;
use arc_servers::{Pool, Version};
use arc_trainer::Trainer;

use super::arena::Arena;
use super::curriculum::Curriculum;
use super::groups::Groups;
use crate::fleet::Fleet;
use crate::sampling::Student;

pub(super) struct Rollouts<'scope, 'env> {
    arena: Arena<'env>,
    workers: WorkerGroup<'env>,
    pool: Option<&'env Pool<'env>>,
    scope: &'scope Scope<'scope, 'env>,
    last_step: u64,
    /// What the servers have, and the number of updates that it is the result of.
    newest: Option<(u64, Arc<Version<'env>>)>,
    /// The coming steps, each with the step at whose start its adapter was the present one.
    ahead: VecDeque<(u64, ScopedJoinHandle<'scope, Result<Groups>>)>,
}

impl Arena<'_> {
    /// Runs `work`, which asks for steps in order, up to `last_step` at most.
    pub(super) fn with_rollouts<T>(
        self,
        workers: WorkerGroup,
        fleet: &Option<Fleet>,
        last_step: u64,
        work: impl FnOnce(&mut Rollouts) -> Result<T>,
    ) -> Result<T> {
        let pool = fleet.as_ref().map(Fleet::connect).transpose()?;
        let result = std::thread::scope(|scope| {
            let _end = EndEpisodes(&self.job.cancellation);
            let (pool, newest, ahead) = (pool.as_ref(), None, VecDeque::new());
            work(&mut Rollouts { arena: self, workers, pool, scope, last_step, newest, ahead })
        });
        self.job.cancellation.reset();
        result
    }
}

/// A failure must not wait for the episodes of steps that will never be taken.
struct EndEpisodes<'a>(&'a CancellationToken);

impl Drop for EndEpisodes<'_> {
    fn drop(&mut self) {
        self.0.cancel(None);
    }
}

impl<'env> Rollouts<'_, 'env> {
    /// The step's groups, and by how many steps the adapter that played them is out of date.
    pub(super) fn next(
        &mut self,
        step: u64,
        trainer: &Trainer,
        curriculum: &Curriculum,
    ) -> Result<(Groups, u64)> {
        let Arena { job, environment, .. } = self.arena;
        let Some(pool) = self.pool else {
            let student = Student {
                workers: self.workers,
                adapter: Some(trainer.adapter()),
                temperature: 1.0,
                faculty: None,
            };
            let groups = self.arena.sample(step, curriculum, |games, take| {
                job.play(environment, student, games, take)
            })?;
            return Ok((groups, 0));
        };
        let furthest = self.last_step.min(step + job.config.servers.staleness);
        for coming in step + self.ahead.len() as u64..=furthest {
            let (arena, version, curriculum) =
                (self.arena, self.publish(pool, step, trainer)?, curriculum.clone());
            let sampling = self.scope.spawn(move || {
                arena.sample(coming, &curriculum, |games, take| {
                    job.play_with(environment, &*version, games, take)
                })
            });
            self.ahead.push_back((step, sampling));
        }
        let (since, sampling) = self.ahead.pop_front().expect("this step has been started");
        let groups = sampling.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        Ok((groups, step - since))
    }

    /// The trainer's adapter on the servers. It is checked there before any episode uses it.
    fn publish(
        &mut self,
        pool: &'env Pool,
        step: u64,
        trainer: &Trainer,
    ) -> Result<Arc<Version<'env>>> {
        if let Some((_, version)) =
            self.newest.as_ref().filter(|(updates, _)| *updates == trainer.updates())
        {
            return Ok(Arc::clone(version));
        }
        self.newest = None;
        let (job, adapter) = (self.arena.job, trainer.adapter());
        let folder = job.config.run.dir.join("rl/serving");
        let version = Arc::new(
            pool.publish(&folder, step, |folder| adapter.save(folder, &job.model_name()))?,
        );
        self.arena.probe(self.workers, adapter, &version, step)?;
        self.newest = Some((trainer.updates(), Arc::clone(&version)));
        Ok(version)
    }
}
