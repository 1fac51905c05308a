//! Cold-start SFT: imitate the assistant's tokens of each trace, and nothing else.

use std::time::Instant;

use anyhow::Result;
use arc_data::files::failure;
use arc_envs::EnvTask;
use arc_runfolder::{Stage, StageSpec};
use arc_trainer::ranks::WorkerGroup;
use arc_trainer::{LossConfig, Sample, Schedule, Trainer, Update};
use serde_json::json;

use crate::datasets::{Datasets, SftData};
use crate::eval::StageEvaluations;
use crate::first_adapter::FirstAdapter;
use crate::hardware::Throughput;
use crate::job::Job;
use crate::loading::{load_decoder, worker_group};
use crate::signals::{catch_signals, stop_if_cancelled};

/// A step that has been taken.
pub struct SftStep {
    pub step: u64,
    pub batch: Vec<Sample>,
    pub update: Update,
    pub seconds: f64,
}

/// The SFT loop: one update for each step and its batch. It needs no run folder: `on_step` does any recording.
pub fn fine_tune(
    workers: WorkerGroup,
    trainer: &mut Trainer,
    schedule: Schedule,
    batches: impl IntoIterator<Item = (u64, Vec<Sample>)>,
    mut on_step: impl FnMut(&Trainer, SftStep) -> Result<()>,
) -> Result<()> {
    for (step, batch) in batches {
        let started = Instant::now();
        let (update, _) = workers.forward_backward(trainer, &batch, LossConfig::default())?;
        trainer.apply(&update, schedule.at(step));
        let seconds = started.elapsed().as_secs_f64();
        on_step(trainer, SftStep { step, batch, update, seconds })?;
    }
    Ok(())
}

/// Trains the run's SFT adapter, or resumes training it.
pub fn sft(job: &Job) -> Result<()> {
    job.run_folder().logged("sft", || {
        let start = FirstAdapter::of_stage(job, "sft", false)?;
        let reserved = reserved_tasks(job, &start)?;
        let data = Datasets::of(job).sft_data(&reserved)?;
        job.host.progress.note(data.summary());

        let mut evaluations = StageEvaluations::load(job, "sft")?;
        let mut stage = open_stage(job, &start, &data, &reserved)?;
        train(job, &start, &data, &mut stage, &mut evaluations)
    })
}

/// The tasks that RL will hold out, whose traces SFT must leave alone.
fn reserved_tasks(job: &Job, start: &FirstAdapter) -> Result<Vec<EnvTask>> {
    let run = job.run_folder();
    let datasets = Datasets::of(job);
    // A stage that has begun keeps its data, whatever `rl.validation` has become.
    if run.has_begun("sft") {
        return Ok(datasets.reserved_tasks_named(&run.held_out_ids("sft")?.unwrap_or_default()));
    }
    start.check()?;
    datasets.reserved_tasks()
}

fn open_stage<'a>(
    job: &'a Job,
    start: &FirstAdapter,
    data: &SftData,
    reserved: &[EnvTask],
) -> Result<Stage<'a>> {
    let settings = &job.config.sft;
    let mut inputs = data.inputs();
    inputs["starting adapter"] = start.fingerprint()?.into();
    inputs["seed"] = json!(job.config.run.seed);
    inputs["batch_size"] = json!(settings.batch_size);
    inputs["lora"] = json!(start.lora);

    let spec = StageSpec {
        name: "sft",
        inputs,
        harness: data.audit.harness(),
        preambles: data.audit.preambles().into(),
        held_out: Some(reserved.iter().map(|task| task.id().to_owned()).collect()),
        start: start.folder.clone(),
        schedule: settings.schedule(data.epoch_length()),
        checkpoint_every: settings.checkpoint_every,
        eval_every: settings.eval_every,
        resume_from: None,
    };
    Stage::open(job.run_folder(), job.host.peak_memory, spec, &data.tasks)
}

/// Loads the model, and takes and records the steps that the stage has left.
fn train(
    job: &Job,
    start: &FirstAdapter,
    data: &SftData,
    stage: &mut Stage,
    evaluations: &mut StageEvaluations,
) -> Result<()> {
    let settings = &job.config.sft;
    let schedule = settings.schedule(data.epoch_length());
    let decoder = load_decoder(job, false)?;
    let mut trainer = start.trainer(&decoder, stage.newest_checkpoint())?;
    let workers = worker_group(job, &decoder);
    let throughput = Throughput::measure(job, start.lora);
    evaluations.attach(&decoder, None)?;

    // The command may have been killed between its last step and the check of that step.
    stop_if_diverged(stage, &trainer)?;
    catch_signals(job)?;
    let steps = stage.begin(&trainer)?;
    stop_if_cancelled(&job.cancellation, stage)?;
    evaluations.score_if_due(stage)?;

    let batch_order = || data.batches(&job.config, &job.model.shape);
    let mut order = batch_order();
    let batches = steps.map(|step| (step, order.at(step)));
    let result = fine_tune(workers, &mut trainer, schedule, batches, |trainer, done| {
        let SftStep { step, seconds, .. } = done;
        let Update { loss, grad_norm, trained_tokens, .. } = done.update;
        let work = throughput.work(&done.batch);
        let (tokens, _) = work;
        let mut figures = vec![
            json!({"loss": loss, "grad_norm": grad_norm, "trained_tokens": trained_tokens}),
            json!({"epoch": batch_order().epochs_after(step), "tokens": tokens}),
            throughput.figures(&[work], seconds),
        ];

        let is_checkpoint = step % settings.checkpoint_every == 0 || step == schedule.steps;
        if is_checkpoint && !data.validation.is_empty() {
            let loss = validation_loss(workers, trainer, &data.validation)?;
            job.host.progress.note(format!("step {step}: validation loss {loss:.4}"));
            figures.push(json!({"validation_loss": loss}));
        }

        let status = format!("loss {loss:.4}, {:.0} tokens/s", tokens as f64 / seconds);
        stage.end_step(trainer, status, &figures)?;
        stop_if_cancelled(&job.cancellation, stage)?;
        stop_if_diverged(stage, trainer)?;
        evaluations.score_if_due(stage)
    });
    stage.finish(&trainer, result)
}

/// The mean negative log-probability of the trained tokens of `samples`.
fn validation_loss(workers: WorkerGroup, trainer: &Trainer, samples: &[Sample]) -> Result<f64> {
    let logprobs = workers.logprobs(Some(trainer.adapter()), samples)?.concat();
    let total: f64 = logprobs.iter().map(|logprob| -f64::from(*logprob)).sum();
    Ok(total / logprobs.len() as f64)
}

/// Fails if the loss has risen and stayed high. The stage is then taken back to its last sound
/// checkpoint, and the later ones are set aside.
fn stop_if_diverged(stage: &mut Stage, trainer: &Trainer) -> Result<()> {
    let is_last_step = stage.steps_left().is_empty();
    let Some(rise) = stage.divergence().filter(|rise| rise.is_certain(is_last_step)) else {
        return Ok(());
    };
    stage.halt(trainer);
    let sound_step = rise.last_sound(&stage.checkpoint_steps()).unwrap_or(0);
    stage.go_back(sound_step)?;

    let message = format!(
        "sft diverged at step {}: its loss went from {:.3} to {:.3}",
        rise.since, rise.before, rise.now
    );
    let hint = format!(
        "the stage is back at step {sound_step}; run it again with a lower `sft.learning_rate`"
    );
    Err(failure(message, hint))
}
