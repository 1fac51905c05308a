//! The RL loop.

use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use arc_runfolder::Stage;
use arc_trainer::Trainer;
use serde_json::json;

use super::curriculum::Curriculum;
use super::early_stop::EarlyStop;
use super::learner::Learner;
use super::metrics::GroupMetrics;
use super::rollouts::Rollouts;
use super::setup::RlSetup;

pub(crate) fn rl(setup: &RlSetup, resume_from: Option<u64>) -> Result<()> {
    let mut stage = setup.open_stage(resume_from)?;
    setup.start(stage.newest_checkpoint(), setup.settings.steps, |trainer, learner, rollouts| {
        let result = train(setup, &mut stage, trainer, learner, rollouts);
        stage.finish(trainer, result)
    })
}

fn train(
    &RlSetup { settings, workers, run, .. }: &RlSetup,
    stage: &mut Stage,
    trainer: &mut Trainer,
    learner: &Learner,
    rollouts: &mut Rollouts,
) -> Result<()> {
    let (schedule, throughput) =
        (settings.schedule(), workers.throughput(trainer.adapter().settings()));
    let (mut curriculum, mut early_stop) = (Curriculum::load(stage.state())?, EarlyStop::default());
    let steps = stage.begin(trainer)?;
    rollouts.publish(*steps.start(), trainer, &curriculum)?;
    for step in steps {
        let started = Instant::now();
        let (mut groups, staleness) = rollouts.take(step, trainer, &curriculum)?;
        let timing =
            json!({"staleness": staleness, "sampling_seconds": started.elapsed().as_secs_f64()});

        groups.compute_advantages(settings);
        groups.save(&run.dir().join(format!("rl/episodes/step-{step:06}.jsonl")))?;
        let metrics = GroupMetrics::of(&groups);
        if step == 1 {
            run.progress.note(format!("first step: {}", metrics.summary()));
        }
        early_stop.observe(&metrics, trainer.updates());
        if early_stop.steps >= settings.patience {
            return Err(stage.collapse(trainer).unwrap_or_else(|| anyhow!(early_stop.reason())));
        }

        let (batches, started) = (learner.batches(&groups), Instant::now());
        let work: Vec<_> = batches.iter().map(|batch| throughput.work(batch)).collect();
        let update = learner.update(trainer, batches, schedule.at(step))?;
        let speed = throughput.figures(&work, started.elapsed().as_secs_f64());

        curriculum.learn(&groups);
        curriculum.store(stage.state())?;
        let figures = vec![json!(update), json!(metrics), timing, speed];
        stage.end_step(trainer, (metrics.summary(), figures))?;
        rollouts.publish(step + 1, trainer, &curriculum)?;
    }
    ensure!(trainer.updates() > 0, early_stop.reason());
    Ok(())
}
