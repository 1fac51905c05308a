//! The RL loop.

use std::ops::ControlFlow::{Break, Continue};

use anyhow::{Error, Result, ensure};
use arc_runfolder::{Collapse, Stage};
use arc_trainer::{NotFinite, Trainer};
use serde_json::json;

use super::curriculum::Curriculum;
use super::early_stop::EarlyStop;
use super::entropy_floor::EntropyFloor;
use super::figures::Figures;
use super::learner::Learner;
use super::metrics::GroupMetrics;
use super::rollouts::Rollouts;
use super::setup::RlSetup;

pub(crate) fn rl(setup: &RlSetup, resume_from: Option<u64>) -> Result<()> {
    let mut stage = setup.open_stage(resume_from)?;
    setup.start(stage.newest_checkpoint(), setup.settings.steps, |trainer, learner, rollouts| {
        let mut result = train(setup, &mut stage, trainer, learner, rollouts);
        if let Some(collapse) = result.as_ref().err().and_then(Error::downcast_ref::<Collapse>) {
            match stage.recover(collapse, trainer)? {
                Continue(()) => return Ok(Continue(stage.newest_checkpoint())),
                Break(error) => result = Err(error),
            }
        }
        stage.finish(trainer, result).map(Break)
    })
}

fn train(
    &RlSetup { settings, workers, run, .. }: &RlSetup,
    stage: &mut Stage,
    trainer: &mut Trainer,
    learner: &Learner,
    rollouts: &mut Rollouts,
) -> Result<()> {
    let throughput = workers.throughput(trainer.adapter().settings());
    let mut curriculum = Curriculum::load(stage.state())?;
    let mut early_stop = EarlyStop::resume(stage, trainer.updates());
    let mut entropy_floor = EntropyFloor::load(stage.state())?;
    let schedule = stage.schedule()?;
    // A stage that has collapsed gets the same verdict when it is run again.
    stage.check_collapse()?;
    workers.catch_signals()?;
    let steps = stage.begin(trainer)?;
    workers.check_cancellation(stage)?;
    for step in steps {
        let mut log = Figures::new(schedule.at(step));
        if stage.lacks_validation() {
            log.held_out("validation_reward_before", rollouts.validate(step - 1, trainer)?);
        }
        let mut groups = rollouts.take(step, trainer, &curriculum)?;
        log.lap("sampling_seconds");

        groups.compute_advantages(settings);
        groups.save(&run.dir().join(format!("rl/episodes/step-{step:06}.jsonl")))?;
        let metrics = GroupMetrics::of(&groups, step);
        if step == 1 {
            run.progress.note(format!("first step: {}", metrics.summary()));
        }
        early_stop.observe(&metrics, trainer.updates() > 0 && stage.is_success(metrics.reward));
        if early_stop.steps >= settings.patience {
            let collapse = stage.total_collapse(trainer);
            return Err(collapse.map_or_else(|| early_stop.reason(), Error::new));
        }
        log.lap("recording_seconds");

        let batches = learner.batches(&groups);
        let work: Vec<_> = batches.iter().map(|batch| throughput.work(&batch.samples)).collect();
        let updates = learner.update(trainer, batches, schedule.at(step), &mut entropy_floor);
        // If the rewards are at fault, the adapter is sound and its steps are saved.
        let mut updates = updates.map_err(|error| match metrics.overflow() {
            Some(cause) if error.is::<NotFinite>() => cause,
            _ => error,
        })?;
        let speed = throughput.figures(&work, log.lap("update_seconds"));
        curriculum.learn(&groups);

        // The adapter has changed, so the step is recorded even if these fail.
        let measured = updates.kl(learner.workers, trainer.adapter()).and_then(|kl| {
            log.update_kl(kl);
            let check = stage.saves_after(step).then(|| rollouts.validate(step, trainer));
            check.unwrap_or(Ok(None)).map(|reward| log.held_out("validation_reward", reward))
        });
        curriculum.store(stage.state())?;
        entropy_floor.store(stage.state());
        let figures = vec![updates.figures(), json!(metrics), log.into(), speed];
        stage.end_step(trainer, (metrics.summary(), figures))?;
        workers.check_cancellation(stage).and(measured)?;
        stage.check_collapse()?;
    }
    ensure!(trainer.updates() > 0, early_stop.reason());
    Ok(())
}
