//! One step of RL that is thrown away, to see whether the rest is worth its time.

use std::ops::ControlFlow;
use std::time::Instant;

use anyhow::{Result, ensure};
use arc_settings::Purpose;
use serde::Serialize;

use super::curriculum::Curriculum;
use super::early_stop::EarlyStop;
use super::entropy_floor::EntropyFloor;
use super::metrics::GroupMetrics;
use super::setup::RlSetup;

#[derive(Clone, Debug, Serialize)]
pub struct Pilot {
    pub episodes: usize,
    /// The share that was solved.
    pub pass_rate: f64,
    pub groups: usize,
    /// The share of those whose rewards differ.
    pub mixed_share: f64,
    pub sampling_seconds: f64,
    pub update_seconds: f64,
    /// All of `rl.steps` at this pace.
    pub projected_hours: f64,
}

pub(crate) fn pilot(setup: &RlSetup, take: impl FnOnce(&Pilot) -> Result<()>) -> Result<()> {
    let RlSetup { settings, workers, run, .. } = *setup;
    let _lock = run.lock("training")?;
    run.check_model()?;
    let (played, sampling_seconds, update_seconds) =
        setup.start(None, 1, |trainer, learner, rollouts| {
            let (started, curriculum) = (Instant::now(), Curriculum::default());
            let mut groups = rollouts.take(1, trainer, &curriculum)?;
            let (sampling_seconds, started) = (started.elapsed().as_secs_f64(), Instant::now());
            groups.compute_advantages(settings);
            learner.update(trainer, learner.batches(&groups), 0.0, &mut EntropyFloor::default())?;
            let update_seconds = started.elapsed().as_secs_f64();
            Ok(ControlFlow::Break((GroupMetrics::of(&groups, 1), sampling_seconds, update_seconds)))
        })?;
    let step_seconds = match workers.config().staleness() {
        1.. if workers.config().samples_on_servers(Purpose::Rl) => {
            sampling_seconds.max(update_seconds)
        }
        _ => sampling_seconds + update_seconds,
    };
    take(&Pilot {
        episodes: played.episodes,
        pass_rate: played.pass_rate.unwrap_or(played.reward),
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
