//! The RL loop.

use std::ops::ControlFlow::{Break, Continue};

use anyhow::{Error, Result, anyhow, ensure};
use arc_runfolder::{Collapse, Stage};
use arc_trainer::Trainer;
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
    let (mut curriculum, mut early_stop) = (Curriculum::load(stage.state())?, EarlyStop::default());
    let (mut entropy_floor, schedule) = (EntropyFloor::load(stage.state())?, stage.schedule()?);
    for step in stage.begin(trainer)? {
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
        early_stop.observe(&metrics, trainer.updates());
        if early_stop.steps >= settings.patience {
            let collapse = stage.total_collapse(trainer);
            return Err(collapse.map_or_else(|| anyhow!(early_stop.reason()), Error::new));
        }
        log.lap("recording_seconds");

        let batches = learner.batches(&groups);
        let work: Vec<_> = batches.iter().map(|batch| throughput.work(&batch.samples)).collect();
        let mut updates =
            learner.update(trainer, batches, schedule.at(step), &mut entropy_floor)?;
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
        stage.end_step(trainer, (metrics.summary(), figures)).and(measured)?;
        stage.check_collapse()?;
    }
    ensure!(trainer.updates() > 0, early_stop.reason());
    Ok(())
}
