//! One step of RL that is thrown away, to see whether the rest is worth its time.

use std::time::Instant;

use anyhow::{Result, ensure};
use arc_settings::Purpose;
use serde::Serialize;

use super::curriculum::Curriculum;
use super::early_stop::EarlyStop;
use super::entropy_floor::EntropyFloor;
use super::inputs::RlInputs;
use super::learner::Learner;
use super::metrics::GroupMetrics;
use super::models::{await_sampler, start_models};
use super::rollouts::{Pacing, with_rollouts};
use crate::job::Job;

/// What the pilot found. The field names are the keys of its JSON output.
#[derive(Clone, Debug, Serialize)]
pub struct Pilot {
    pub episodes: usize,
    /// The share of episodes that solved their task.
    pub pass_rate: f64,
    pub groups: usize,
    /// The share of groups whose rewards differ.
    pub mixed_share: f64,
    pub sampling_seconds: f64,
    pub update_seconds: f64,
    /// The time that all of `rl.steps` would take at this pace.
    pub projected_hours: f64,
}

/// What the pilot's step gave, and how long its two halves took.
struct TrialStep {
    played: GroupMetrics,
    sampling_seconds: f64,
    update_seconds: f64,
}

/// Hands `take` the figures of a first step of RL, and then fails if that step had nothing to
/// reinforce. No adapter, checkpoint or metric is stored.
pub fn rl_pilot(job: &Job, take: impl FnOnce(&Pilot) -> Result<()>) -> Result<()> {
    let settings = &job.config.rl;
    let run = job.run_folder();
    let inputs = RlInputs::load(job, true)?;
    let _lock = run.lock("training")?;
    run.check_model()?;
    run.check_finished(&settings.start_from)?;
    let TrialStep { played, sampling_seconds, update_seconds } = try_step(job, &inputs)?;

    // Servers go on sampling during an update, if their episodes may be a step old.
    let overlaps = job.config.staleness() > 0 && job.config.samples_on_servers(Purpose::Rl);
    let step_seconds = if overlaps {
        sampling_seconds.max(update_seconds)
    } else {
        sampling_seconds + update_seconds
    };
    if job.config.staleness() > 0 {
        let note = "this step waited for its slowest episode, which staleness spares most later \
                    steps, so the projection is probably too high";
        run.progress.note(note);
    }
    take(&Pilot {
        episodes: played.episodes,
        pass_rate: played.pass_rate.or(played.reward).unwrap_or(0.0),
        groups: played.groups,
        mixed_share: played.mixed_groups as f64 / played.groups as f64,
        sampling_seconds,
        update_seconds,
        projected_hours: step_seconds * settings.steps as f64 / 3600.0,
    })?;

    let mut early_stop = EarlyStop::default();
    early_stop.observe(&played, false);
    ensure!(early_stop.steps == 0, early_stop.reason());
    Ok(())
}

fn try_step(job: &Job, inputs: &RlInputs) -> Result<TrialStep> {
    let tasks = inputs.start_tasks()?;
    let (models, starting) = start_models(job, inputs.start.lora)?;
    let decoder = &models.student;
    let mut trainer = inputs.start.trainer(decoder, None)?;
    let learner = Learner::new(job, &models, inputs)?;
    let mut inference = await_sampler(job, starting, decoder)?;

    let sampler = inputs.group_sampler(&tasks);
    let pacing = Pacing::of(&job.config, 1);
    with_rollouts(sampler, pacing, learner.workers, &mut *inference, |rollouts| {
        let started = Instant::now();
        let mut curriculum = Curriculum::default();
        let mut groups = rollouts.take(1, &trainer, &curriculum)?;
        let sampling_seconds = started.elapsed().as_secs_f64();

        // The update is made only to time it, so its learning rate is 0.
        let started = Instant::now();
        groups.compute_advantages(&job.config.rl);
        let batches = learner.batches(&groups);
        learner.update(&mut trainer, batches, 0.0, &mut EntropyFloor::default())?;
        let update_seconds = started.elapsed().as_secs_f64();

        let hints = curriculum.learn(&groups, &inputs.solutions, &job.config.rl.hints);
        Ok(TrialStep {
            played: GroupMetrics::of(&groups, 1, hints),
            sampling_seconds,
            update_seconds,
        })
    })
}
