//! The trainer's side of sampling: it publishes the adapter, and waits for groups of episodes.
//!
//! Servers go on sampling during an update. The built-in sampler shares the trainer's devices, so it
//! takes turns with the trainer, and its episodes wait meanwhile.

use anyhow::{Result, ensure};
use arc_model::{Adapter, EngineStats};
use arc_rollout::{CancellationToken, EpisodePool, FailureShare};
use arc_settings::Config;
use arc_trainer::Trainer;
use arc_trainer::ranks::WorkerGroup;

use super::curriculum::Curriculum;
use super::episode_queue::RlQueue;
use super::group_queue::StepQuota;
use super::group_sampler::GroupSampler;
use super::groups::Groups;
use super::probe::Probe;
use crate::inference::{Inference, Unprobed};

/// How far sampling may run ahead of the trainer.
#[derive(Clone, Copy)]
pub(super) struct Pacing {
    quota: StepQuota,
    /// Episodes are played in fixed waves, while the trainer waits.
    is_deterministic: bool,
}

pub(super) struct Rollouts<'r, 'pool, 'env, 'job> {
    sampler: GroupSampler<'env>,
    pacing: Pacing,
    workers: WorkerGroup<'r>,
    inference: &'r mut dyn Inference<'job>,
    queue: &'r RlQueue<'env>,
    pool: &'r EpisodePool<'pool>,
    /// The number of steps that the published adapter has taken.
    published: Option<u64>,
}

impl Pacing {
    pub(super) fn of(config: &Config, last_step: u64) -> Self {
        Self {
            quota: StepQuota::of(config, last_step),
            is_deterministic: config.sampler.deterministic,
        }
    }

    /// The number of steps whose groups can be under way at once.
    fn steps_ahead(self) -> usize {
        self.quota.staleness as usize + 1
    }
}

/// Keeps episodes playing for as long as `work` runs, which takes its steps in order.
pub(super) fn with_rollouts<T>(
    sampler: GroupSampler,
    pacing: Pacing,
    workers: WorkerGroup,
    inference: &mut dyn Inference,
    work: impl FnOnce(&mut Rollouts) -> Result<T>,
) -> Result<T> {
    let episodes_per_step = pacing.quota.mixed * sampler.settings.group_size;
    let mut episodes = sampler.episodes;
    if !pacing.is_deterministic {
        let most_in_play = pacing.quota.most_in_play() * sampler.settings.group_size;
        episodes.concurrency = episodes.concurrency.min(most_in_play);
    }
    let queue = &RlQueue::new(sampler, pacing.quota, pacing.is_deterministic);
    let failures = FailureShare::new(episodes_per_step);
    let pool = &EpisodePool::new(queue, episodes, failures, sampler.progress.warner());
    let policy = (!pacing.is_deterministic).then(|| inference.continuous(episodes.concurrency));

    let result = std::thread::scope(|scope| {
        let _stop = StopOnDrop { pool, cancellation: episodes.cancellation };
        if let Some(policy) = &policy {
            pool.start_threads(scope, &**policy);
        }
        work(&mut Rollouts { sampler, pacing, workers, inference, queue, pool, published: None })
    });
    episodes.cancellation.reset();
    result
}

/// Ends the episodes of steps that will never be taken, also after a panic.
struct StopOnDrop<'r, 'pool> {
    pool: &'r EpisodePool<'pool>,
    cancellation: &'r CancellationToken,
}

impl Drop for StopOnDrop<'_, '_> {
    fn drop(&mut self) {
        self.pool.close();
        self.cancellation.cancel(None);
    }
}

impl Rollouts<'_, '_, '_, '_> {
    /// The groups that `step` trains on.
    pub(super) fn take(
        &mut self,
        step: u64,
        trainer: &Trainer,
        curriculum: &Curriculum,
    ) -> Result<Groups> {
        let max_draws = self.pacing.quota.played * self.pacing.steps_ahead();
        let order = self.sampler.order(step, curriculum, max_draws);

        let queue = self.queue;
        self.publish(step - 1, trainer)?;
        let all = self.sample(|| queue.begin_step(step, order), || queue.take_step())?;
        // A server that was down at first has got its adapter late, and has played without a probe.
        self.probe_servers(step - 1, trainer)?;
        Ok(Groups { all })
    }

    /// What the built-in sampler of rank 0 has done for the last step.
    pub(super) fn sampler_stats(&self) -> Option<EngineStats> {
        self.inference.stats()
    }

    /// The mean reward on the held-out tasks, if there are any, of the adapter after `steps_taken`.
    pub(super) fn validate(&mut self, steps_taken: u64, trainer: &Trainer) -> Result<Option<f64>> {
        if self.sampler.held_out.is_empty() {
            return Ok(None);
        }
        let queue = self.queue;
        self.publish(steps_taken, trainer)?;
        let groups = self.sample(|| queue.begin_validation(), || queue.take_validation())?;

        let episodes = groups.iter().flat_map(|group| &group.episodes);
        let mut rewards: Vec<f64> = episodes.map(|episode| episode.reward).collect();
        ensure!(!rewards.is_empty(), "no episode of the held-out tasks could be played");
        // The order in which the episodes finished must not change the sum's rounding.
        rewards.sort_by(f64::total_cmp);
        let mean = rewards.iter().sum::<f64>() / rewards.len() as f64;
        self.sampler.progress.note(format!("step {steps_taken}: held-out reward {mean:.3}"));
        Ok(Some(mean))
    }

    /// Has `begin` put work into the queue, and samples until `ready` returns something.
    fn sample<T: Send>(
        &mut self,
        begin: impl FnOnce() + Send,
        mut ready: impl FnMut() -> Option<T> + Send,
    ) -> Result<T> {
        let pool = self.pool;
        let mut result = None;
        if self.pacing.is_deterministic {
            begin();
            self.inference.play(pool)?;
            result = Some(pool.wait_for(ready)?);
        } else {
            // Nothing new may start before the sampler has switched to the published adapter.
            let mut begin = Some(begin);
            self.inference.resume(&mut || {
                if let Some(begin) = begin.take() {
                    begin();
                }
                result = Some(pool.wait_for(&mut ready)?);
                Ok(())
            })?;
        }
        self.inference.sleep()?;
        Ok(result.expect("the wait has succeeded"))
    }

    fn publish(&mut self, steps_taken: u64, trainer: &Trainer) -> Result<()> {
        if self.published == Some(steps_taken) && self.inference.is_ready() {
            return Ok(());
        }
        self.published = Some(steps_taken);
        self.inference.publish(steps_taken, Some(trainer.adapter()))?;
        self.probe_servers(steps_taken, trainer)
    }

    /// Checks each server that has loaded an adapter since the last check.
    fn probe_servers(&mut self, steps_taken: u64, trainer: &Trainer) -> Result<()> {
        for Unprobed { number, version, servers } in self.inference.take_unprobed() {
            let earlier = match version.folder() {
                Some(folder) if number != steps_taken => {
                    Some(Adapter::load(folder, self.workers.passes.decoder)?)
                }
                _ => None,
            };
            let adapter = earlier.as_ref().unwrap_or(trainer.adapter());
            let probe = Probe {
                sampler: self.sampler,
                workers: self.workers,
                adapter,
                step: steps_taken + 1,
            };
            probe.check(&version, servers)?;
        }
        Ok(())
    }
}
