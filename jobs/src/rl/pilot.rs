//! One step of RL that is thrown away, to see whether the rest is worth its time.

use std::time::Instant;

use anyhow::{Result, ensure};
use arc_trainer::Trainer;
use serde::Serialize;

use super::arena::Arena;
use super::learner::Learner;
use super::{Curriculum, Fruitless, Start};
use crate::job::Job;

/// What the first step of RL would find.
#[derive(Clone, Debug, Serialize)]
pub struct Pilot {
    /// The episodes that were played.
    pub episodes: usize,
    /// Their mean reward.
    pub pass_rate: f64,
    /// The groups that they formed.
    pub groups: usize,
    /// The share of those whose rewards differ.
    pub mixed_share: f64,
    /// The time that playing took.
    pub sampling_seconds: f64,
    /// The time that the update took.
    pub update_seconds: f64,
    /// All of `rl.steps` at this pace.
    pub projected_hours: f64,
}

impl Job {
    /// Hands `take` the figures of a first step, and then fails if it had nothing to reinforce.
    /// No adapter, checkpoint or metric is stored.
    pub fn pilot(&self, take: impl FnOnce(&Pilot) -> Result<()>) -> Result<()> {
        let config = &self.config;
        let start = Start::of(self)?;
        let (tasks, shaper) = (self.playable_tasks()?, self.load_shaper()?);
        let _lock = self.lock("training")?;
        self.check_model()?;
        let sandbox = self.start_sandbox()?;
        let fleet = self.start_fleet(start.lora()?)?;
        let decoder = self.load_decoder()?;
        let mut trainer =
            Trainer::new(&decoder, start.adapter(&decoder)?, config.trainer, config.optimizer);
        let learner = Learner::new(self, self.workers(&decoder), || start.adapter(&decoder))?;
        let environment = self.environment(&sandbox);
        let arena = Arena { job: self, environment, tasks: &tasks, shaper: shaper.as_ref() };

        let (groups, sampling_seconds) =
            arena.with_rollouts(learner.workers, &fleet, 1, |rollouts| {
                let started = Instant::now();
                let (groups, _) = rollouts.next(1, &trainer, &Curriculum::default())?;
                Ok((groups, started.elapsed().as_secs_f64()))
            })?;
        let started = Instant::now();
        learner.learn(&mut trainer, groups.batches(&config.rl), 0.0)?;
        let update_seconds = started.elapsed().as_secs_f64();

        let step_seconds = if fleet.is_some() && config.servers.staleness > 0 {
            sampling_seconds.max(update_seconds)
        } else {
            sampling_seconds + update_seconds
        };
        let played = groups.metrics();
        take(&Pilot {
            episodes: played.episodes,
            pass_rate: played.reward,
            groups: played.groups,
            mixed_share: played.mixed_groups as f64 / played.groups as f64,
            sampling_seconds,
            update_seconds,
            projected_hours: step_seconds * config.rl.steps as f64 / 3600.0,
        })?;
        let mut fruitless = Fruitless::default();
        fruitless.note(&played, 0);
        ensure!(fruitless.steps == 0, fruitless.account());
        Ok(())
    }
}
