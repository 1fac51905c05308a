//! The RL loop.

use std::ops::ControlFlow;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use arc_runfolder::{Collapse, Stage};
use arc_trainer::Trainer;
use serde_json::{Value, json};

use super::curriculum::Curriculum;
use super::early_stop::EarlyStop;
use super::entropy_floor::EntropyFloor;
use super::learner::Learner;
use super::metrics::GroupMetrics;
use super::rollouts::Rollouts;
use super::setup::RlSetup;

pub(crate) fn rl(setup: &RlSetup, resume_from: Option<u64>) -> Result<()> {
    let mut stage = setup.open_stage(resume_from)?;
    setup.start(stage.newest_checkpoint(), setup.settings.steps, |trainer, learner, rollouts| {
        let mut result = train(setup, &mut stage, trainer, learner, rollouts);
        if let Some(collapse) =
            result.as_ref().err().and_then(|error| error.downcast_ref::<Collapse>())
        {
            match stage.recover(collapse, trainer)? {
                ControlFlow::Continue(()) => {
                    return Ok(ControlFlow::Continue(stage.newest_checkpoint()));
                }
                ControlFlow::Break(error) => result = Err(error),
            }
        }
        stage.finish(trainer, result).map(ControlFlow::Break)
    })
}

fn train(
    &RlSetup { settings, workers, run, .. }: &RlSetup,
    stage: &mut Stage,
    trainer: &mut Trainer,
    learner: &Learner,
    rollouts: &mut Rollouts,
) -> Result<()> {
    let (schedule, rate_factor) = (settings.schedule(), stage.rate_factor()?);
    let throughput = workers.throughput(trainer.adapter().settings());
    let (mut curriculum, mut early_stop) = (Curriculum::load(stage.state())?, EarlyStop::default());
    let mut entropy_floor = EntropyFloor::load(stage.state())?;
    for step in stage.begin(trainer)? {
        let mut log = StepLog::new();
        if stage.lacks_validation() {
            log.measure(
                "validation_reward_before",
                "validation_seconds",
                rollouts.validate(step - 1, trainer),
            )?;
        }
        let mut groups = rollouts.take(step, trainer, &curriculum)?;
        log.lap("sampling_seconds");

        groups.compute_advantages(settings);
        groups.save(&run.dir().join(format!("rl/episodes/step-{step:06}.jsonl")))?;
        let metrics = GroupMetrics::of(&groups, step);
        if step == 1 {
            run.progress.note(format!("first step: {}", metrics.summary()));
        }
        early_stop.observe(&metrics, trainer.updates());
        if early_stop.steps >= settings.patience {
            return Err(stage
                .total_collapse(trainer)
                .map_or(anyhow!(early_stop.reason()), Into::into));
        }

        let (batches, rate) = (learner.batches(&groups), rate_factor * schedule.at(step));
        let work: Vec<_> = batches.iter().map(|batch| throughput.work(&batch.samples)).collect();
        log.lap("recording_seconds");
        let mut updates = learner.update(trainer, batches, rate, &mut entropy_floor)?;
        let speed = throughput.figures(&work, log.lap("update_seconds"));

        // The adapter has changed, so the step is recorded even if these fail.
        let mut measured = log.measure(
            "update_kl",
            "update_seconds",
            updates.kl(learner.workers, trainer.adapter()),
        );
        if measured.is_ok() && stage.saves_after(step) {
            measured = log.measure(
                "validation_reward",
                "validation_seconds",
                rollouts.validate(step, trainer),
            );
        }
        curriculum.learn(&groups);
        curriculum.store(stage.state())?;
        entropy_floor.store(stage.state());
        let figures = vec![
            json!({"learning_rate": rate}),
            updates.figures(),
            json!(metrics),
            log.figures,
            speed,
        ];
        stage.end_step(trainer, (metrics.summary(), figures)).and(measured)?;
        stage.check_collapse()?;
    }
    ensure!(trainer.updates() > 0, early_stop.reason());
    Ok(())
}

/// Where a step's time goes, and what is measured beside its updates.
struct StepLog {
    figures: Value,
    since: Instant,
}

impl StepLog {
    fn new() -> Self {
        Self { figures: json!({}), since: Instant::now() }
    }

    /// Adds the seconds since the last lap to that key, and returns them.
    fn lap(&mut self, key: &str) -> f64 {
        let seconds = std::mem::replace(&mut self.since, Instant::now()).elapsed().as_secs_f64();
        self.figures[key] = (self.figures[key].as_f64().unwrap_or(0.0) + seconds).into();
        seconds
    }

    fn measure(&mut self, key: &str, lap: &str, value: Result<Option<f64>>) -> Result<()> {
        if let Some(value) = value? {
            self.figures[key] = value.into();
            self.lap(lap);
        }
        Ok(())
    }
}
