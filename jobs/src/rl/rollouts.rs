//! The trainer's side of sampling: it publishes the adapter, and waits for groups. Servers go on
//! sampling during an update. The built-in sampler takes turns with it, and its episodes wait.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::{Result, ensure};
use arc_model::{Adapter, Decoder};
use arc_rollout::servers::Version;
use arc_trainer::Trainer;

use super::curriculum::Curriculum;
use super::episode_pool::{EpisodePool, State};
use super::group_queue::Limits;
use super::group_sampler::GroupSampler;
use super::groups::Groups;
use crate::setup::{Inference, Workers};

pub(super) struct Rollouts<'r, 'env, 'job> {
    sampler: GroupSampler<'env>,
    workers: Workers<'env>,
    decoder: &'r Decoder,
    inference: &'r mut dyn Inference<'job>,
    pool: &'r EpisodePool<'env>,
    limits: Limits,
    /// The number of steps that the published adapter has taken.
    published: Option<u64>,
    /// Those on servers that unfinished groups may have used, oldest first.
    versions: VecDeque<Arc<Version<'job>>>,
}

/// Runs `work`, which takes the steps in order, up to `last_step` at most.
pub(super) fn with_rollouts<T>(
    sampler: GroupSampler,
    (workers, decoder): (Workers, &Decoder),
    inference: &mut dyn Inference,
    last_step: u64,
    work: impl FnOnce(&mut Rollouts) -> Result<T>,
) -> Result<T> {
    let (settings, staleness) = (sampler.settings, workers.config().staleness());
    let played = settings.groups * (settings.refills + 1);
    let limits = Limits { mixed: settings.groups, played, staleness, last_step };
    let in_play = settings.groups * settings.group_size * (staleness as usize + 1);
    let policy = inference.continuous(in_play.min(sampler.episodes.concurrency));
    let threads = match workers.config().sampler.deterministic {
        true => 0,
        false => policy.concurrency().min(in_play).min(sampler.episodes.concurrency),
    };
    let pool = &EpisodePool::new(sampler, workers, limits);
    let result = std::thread::scope(|scope| {
        let _close = CloseOnDrop(pool, workers);
        for _ in 0..threads {
            scope.spawn(|| pool.work(&*policy));
        }
        let (published, versions) = Default::default();
        work(&mut Rollouts {
            sampler,
            workers,
            decoder,
            inference,
            pool,
            limits,
            published,
            versions,
        })
    });
    workers.cancellation.reset();
    result
}

/// A failure must not wait for the episodes of steps that will never be taken.
struct CloseOnDrop<'r, 'env>(&'r EpisodePool<'env>, Workers<'env>);

impl Drop for CloseOnDrop<'_, '_> {
    fn drop(&mut self) {
        self.0.close(None);
        self.1.cancellation.cancel(None);
    }
}

impl Rollouts<'_, '_, '_> {
    pub(super) fn take(
        &mut self,
        step: u64,
        trainer: &Trainer,
        curriculum: &Curriculum,
    ) -> Result<Groups> {
        let Self { sampler, pool, limits: Limits { played, staleness, .. }, .. } = *self;
        let order = sampler.order(step, curriculum, played * (staleness as usize + 1));
        let all =
            self.sample(step - 1, trainer, || pool.begin(step, order), |state| state.queue.take())?;
        // A server that got an adapter late has played without a probe.
        for version in &self.versions {
            let late = version.take_unprobed();
            if let Some(folder) = version.folder().filter(|_| !late.is_empty()) {
                let adapter = Adapter::load(folder, self.decoder)?;
                sampler.probe(self.workers.group(self.decoder), &adapter, (version, late), step)?;
            }
        }
        Ok(Groups { all })
    }

    /// The mean reward on the held-out tasks, if there are any, after so many `steps`.
    pub(super) fn validate(&mut self, steps: u64, trainer: &Trainer) -> Result<Option<f64>> {
        let (pool, count) = (self.pool, self.sampler.held_out.len());
        if count == 0 {
            return Ok(None);
        }
        let draws = self.sampler.held_out_draws();
        let is_whole = |state: &mut State| {
            (state.held_out.len() == count).then(|| std::mem::take(&mut state.held_out))
        };
        let groups = self.sample(steps, trainer, || pool.add(draws), is_whole)?;
        let mut rewards: Vec<f64> =
            groups.iter().flat_map(|group| &group.episodes).map(|each| each.reward).collect();
        ensure!(!rewards.is_empty(), "no episode of the held-out tasks could be played");
        // The order in which they finished must not change the sum.
        rewards.sort_by(f64::total_cmp);
        let mean = rewards.iter().sum::<f64>() / rewards.len() as f64;
        self.workers.progress.note(format!("step {steps}: held-out reward {mean:.3}"));
        Ok(Some(mean))
    }

    /// Samples with the trainer's adapter from `start` on, until `ready` gives something.
    fn sample<T: Send>(
        &mut self,
        steps: u64,
        trainer: &Trainer,
        start: impl FnOnce() + Send,
        mut ready: impl FnMut(&mut State) -> Option<T> + Send,
    ) -> Result<T> {
        self.publish(steps, trainer)?;
        let (pool, mut start, mut result) = (self.pool, Some(start), None);
        if self.workers.config().sampler.deterministic {
            start.take().into_iter().for_each(|start| start());
            self.play_in_waves()?;
            result = Some(pool.wait(ready)?);
        } else {
            self.inference.resume(&mut || {
                start.take().into_iter().for_each(|start| start());
                pool.wait(&mut ready).map(|found| result = Some(found))
            })?;
        }
        self.inference.sleep()?;
        Ok(result.expect("the wait has succeeded"))
    }

    /// Which episodes are sampled together then depends on nothing's timing.
    fn play_in_waves(&mut self) -> Result<()> {
        let Self { sampler, workers, pool, ref mut inference, .. } = *self;
        loop {
            let jobs = pool.drain();
            if jobs.is_empty() {
                return Ok(());
            }
            let specs: Vec<_> = jobs.iter().map(|(draw, index)| draw.spec(*index)).collect();
            let take = &mut |index: usize, episode| pool.finish(&jobs[index], episode);
            workers.play_student(sampler.episodes, (&mut **inference, None), &specs, take)?;
        }
    }

    fn publish(&mut self, steps: u64, trainer: &Trainer) -> Result<()> {
        // Servers keep an adapter. The built-in sampler gives it up when it sleeps.
        if self.published.replace(steps) == Some(steps) && !self.versions.is_empty() {
            return Ok(());
        }
        self.inference.publish(steps, Some(trainer.adapter()))?;
        let Some(version) = self.inference.in_background() else { return Ok(()) };
        let (workers, servers) = (self.workers.group(self.decoder), version.take_unprobed());
        self.sampler.probe(workers, trainer.adapter(), (&version, servers), steps + 1)?;
        self.versions.push_back(version);
        if self.versions.len() as u64 > self.limits.staleness + 1 {
            self.versions.pop_front();
        }
        Ok(())
    }
}
