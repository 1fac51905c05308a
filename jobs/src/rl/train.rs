//! The RL loop.

use anyhow::{Result, ensure};
use arc_rollout::CancellationToken;
use arc_runfolder::{Collapse, RunFolder, Stage};
use arc_settings::RlSettings;
use arc_trainer::{NotFinite, Trainer};
use serde_json::json;

use super::collapse::{roll_back, schedule_after_rollbacks, total_collapse};
use super::curriculum::Curriculum;
use super::early_stop::EarlyStop;
use super::entropy_floor::EntropyFloor;
use super::figures::Figures;
use super::inputs::RlInputs;
use super::learner::Learner;
use super::metrics::GroupMetrics;
use super::models::{await_sampler, start_models};
use super::rollouts::{Pacing, Rollouts, with_rollouts};
use super::updates::Updates;
use crate::datasets::Solutions;
use crate::eval::StageEvaluations;
use crate::hardware::Throughput;
use crate::job::Job;
use crate::signals::{catch_signals, stop_if_cancelled};

/// What stays the same from step to step.
struct RlLoop<'a> {
    settings: &'a RlSettings,
    learner: &'a Learner<'a>,
    solutions: &'a Solutions,
    throughput: Throughput,
    run: RunFolder<'a>,
    cancellation: &'a CancellationToken,
}

/// Trains the run's RL adapter, or resumes training it.
///
/// With `from_step` it goes back to that step's checkpoint, or with 0 to the start, and sets the later
/// steps aside.
pub fn rl(job: &Job, from_step: Option<u64>) -> Result<()> {
    job.run_folder().logged("rl", || run_stage(job, from_step))
}

fn run_stage(job: &Job, from_step: Option<u64>) -> Result<()> {
    let settings = &job.config.rl;
    let run = job.run_folder();
    let inputs = RlInputs::load(job, from_step == Some(0))?;
    let mut evaluations = StageEvaluations::load(job, "rl")?;
    let mut stage = inputs.open_stage(from_step)?;
    if stage.newest_checkpoint().is_none() {
        run.check_finished(&settings.start_from)?;
    }

    let tasks = inputs.start_tasks()?;
    let (models, starting) = start_models(job, inputs.start.lora)?;
    let decoder = &models.student;
    let mut trainer = inputs.start.trainer(decoder, stage.newest_checkpoint())?;
    let learner = Learner::new(job, &models, &inputs)?;
    let mut inference = await_sampler(job, starting, decoder)?;
    evaluations.attach(decoder, Some(&*inference))?;

    let throughput = Throughput::measure(job, trainer.adapter().settings());
    let rl_loop = RlLoop {
        settings,
        learner: &learner,
        solutions: &inputs.solutions,
        throughput,
        run,
        cancellation: &job.cancellation,
    };
    let sampler = inputs.group_sampler(&tasks);
    let pacing = Pacing::of(&job.config, settings.steps);
    catch_signals(job)?;

    // Each pass ends with the last step, with an error, or with a rollback.
    loop {
        // The stage is saved inside, so that this need not wait for the episodes that are under way.
        let is_finished =
            with_rollouts(sampler, pacing, learner.workers, &mut *inference, |rollouts| {
                match rl_loop.train(&mut stage, &mut trainer, rollouts, &mut evaluations) {
                    Ok(Some(collapse)) => {
                        roll_back(collapse, settings, &mut stage, &trainer, run.progress)
                            .map(|()| false)
                    }
                    ended => stage.finish(&trainer, ended.map(drop)).map(|()| true),
                }
            })?;
        if is_finished {
            return Ok(());
        }
        trainer = inputs.start.trainer(decoder, stage.newest_checkpoint())?;
    }
}

impl RlLoop<'_> {
    /// Takes the steps that the stage has left. It ends early with a collapse, if it finds one.
    fn train(
        &self,
        stage: &mut Stage,
        trainer: &mut Trainer,
        rollouts: &mut Rollouts,
        evaluations: &mut StageEvaluations,
    ) -> Result<Option<Collapse>> {
        let Self { settings, learner, run, .. } = *self;
        let patience = settings.patience as usize;
        let mut curriculum = Curriculum::load(stage.state())?;
        let mut early_stop = EarlyStop::resume(stage, trainer.updates());
        let mut entropy_floor = EntropyFloor::load(stage.state())?;
        let schedule = schedule_after_rollbacks(settings, stage, run.progress)?;

        // A stage that has collapsed gets the same verdict when it is run again.
        if let Some(collapse) = stage.lasting_fall(patience) {
            return Ok(Some(collapse));
        }
        let steps = stage.begin(trainer)?;
        stop_if_cancelled(self.cancellation, stage)?;
        evaluations.score_if_due(stage)?;

        for step in steps {
            let learning_rate = schedule.at(step);
            let mut figures = Figures::new(learning_rate);
            if stage.lacks_validation() {
                figures.held_out("validation_reward_before", rollouts.validate(step - 1, trainer)?);
            }

            // Sample groups of episodes, and compare the episodes within each group.
            let mut groups = rollouts.take(step, trainer, &curriculum)?;
            figures.lap("sampling_seconds");
            figures.sampler(rollouts.sampler_stats());
            groups.compute_advantages(settings);
            groups.save(&run.dir().join(format!("rl/episodes/step-{step:06}.jsonl")))?;
            let hints = curriculum.learn(&groups, self.solutions, &settings.hints);
            let metrics = GroupMetrics::of(&groups, step, hints);
            if step == 1 {
                run.progress.note(format!("first step: {}", metrics.summary()));
            }

            // Stop if several steps in a row have had nothing to learn from.
            early_stop.observe(&metrics, trainer.updates() > 0 && stage.is_success(metrics.reward));
            if early_stop.steps >= settings.patience {
                return total_collapse(stage, trainer).map(Some).ok_or_else(|| early_stop.reason());
            }
            figures.lap("recording_seconds");

            // Move the adapter towards the better episodes.
            let batches = learner.batches(&groups);
            let work: Vec<_> =
                batches.iter().map(|batch| self.throughput.work(&batch.samples)).collect();
            let updates = learner.update(trainer, batches, learning_rate, &mut entropy_floor);
            let mut updates = updates.map_err(|error| blame_rewards(error, &metrics))?;
            let speed = self.throughput.figures(&work, figures.lap("update_seconds"));

            // The adapter has changed, so the step is recorded even if measuring it fails.
            let validates = stage.saves_after(step).then_some(step);
            let measured = self.measure(&updates, trainer, rollouts, validates, &mut figures);
            curriculum.store(stage.state())?;
            entropy_floor.store(stage.state());
            let line = [updates.figures(), json!(metrics), figures.into(), speed];
            stage.end_step(trainer, metrics.summary() + &updates.summary(), &line)?;
            stop_if_cancelled(self.cancellation, stage)?;
            measured?;

            if let Some(collapse) = stage.lasting_fall(patience) {
                return Ok(Some(collapse));
            }
            evaluations.score_if_due(stage)?;
        }
        ensure!(trainer.updates() > 0, early_stop.reason());
        Ok(None)
    }

    /// Adds to `figures` how far the updates have moved the policy, and at a `validated_step` the
    /// reward on the held-out tasks.
    fn measure(
        &self,
        updates: &Updates,
        trainer: &Trainer,
        rollouts: &mut Rollouts,
        validated_step: Option<u64>,
        figures: &mut Figures,
    ) -> Result<()> {
        figures.update_kl(updates.kl(self.learner.workers, trainer.adapter())?);
        if let Some(step) = validated_step {
            figures.held_out("validation_reward", rollouts.validate(step, trainer)?);
        }
        Ok(())
    }
}

/// Huge rewards can make a gradient overflow. The adapter is then still sound, and under another error
/// than [`NotFinite`] its steps so far are saved.
fn blame_rewards(error: anyhow::Error, metrics: &GroupMetrics) -> anyhow::Error {
    match metrics.overflow() {
        Some(cause) if error.is::<NotFinite>() => cause,
        _ => error,
    }
}
