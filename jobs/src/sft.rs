//! Cold-start SFT: imitate the assistant's tokens of each trace, and nothing else.

use std::time::Instant;

use anyhow::Result;
use arc_runfolder::{RunFolder, Stage, StageSpec};
use arc_settings::SftSettings;
use arc_trainer::ranks::WorkerGroup;
use arc_trainer::{LossConfig, Sample, Schedule, Trainer, Update};
use serde_json::json;

use crate::first_adapter::FirstAdapter;
use crate::setup::{Datasets, Workers};

pub struct SftStep {
    pub step: u64,
    pub batch: Vec<Sample>,
    pub update: Update,
    pub seconds: f64,
}

/// One update for each step and its batch. It needs no run folder: `on_step` does any recording.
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

pub(crate) fn sft(
    settings: &SftSettings,
    datasets: Datasets,
    workers: Workers,
    run: RunFolder,
) -> Result<()> {
    let start = FirstAdapter::of_stage("sft", false, workers, run)?;
    // A stage that has begun keeps its data, whatever `rl.validation` has become.
    let reserved = if run.has_begun("sft") {
        datasets.reserved_tasks_named(&run.held_out_ids("sft")?.unwrap_or_default())
    } else {
        start.check()?;
        datasets.reserved_tasks()?
    };
    let data = datasets.sft_data(&reserved)?;
    let (seed, SftSettings { batch_size, checkpoint_every, .. }) = (run.seed(), settings);
    run.progress.note(data.summary());
    let (mut inputs, lora) = (data.inputs(), start.lora);
    inputs["starting adapter"] = start.fingerprint()?.into();
    (inputs["seed"], inputs["batch_size"], inputs["lora"]) =
        (json!(seed), json!(batch_size), json!(lora));
    let (schedule, checkpoint_every) = (settings.schedule(data.epoch_length()), *checkpoint_every);
    let spec = StageSpec {
        name: "sft",
        inputs,
        harness: data.audit.harness(),
        preambles: data.audit.preambles().into(),
        held_out: Some(reserved.iter().map(|task| task.id().clone()).collect()),
        start: start.folder.clone(),
        schedule,
        checkpoint_every,
        resume_from: None,
    };
    let mut stage = Stage::open(run, workers.peak_memory, spec, &data.tasks)?;
    let decoder = workers.load_decoder(false)?;
    let first = || start.load(&decoder);
    let mut trainer = workers.resume_trainer(&decoder, stage.newest_checkpoint(), first)?;
    let (group, throughput) = (workers.group(&decoder), workers.throughput(lora));

    // The command may have been killed between the last step and its verdict.
    stage.check_divergence(&trainer)?;
    workers.catch_signals()?;
    let steps = stage.begin(&trainer)?;
    workers.check_cancellation(&stage)?;
    let mut order = data.batches(*batch_size, seed);
    let batches = steps.map(|step| (step, order.at(step)));
    let result = fine_tune(group, &mut trainer, schedule, batches, |trainer, done| {
        let SftStep { step, seconds, .. } = done;
        let Update { loss, grad_norm, trained_tokens, .. } = done.update;
        let (work, epoch) =
            (throughput.work(&done.batch), data.batches(*batch_size, seed).epochs_after(step));
        let mut figures = vec![
            json!({"loss": loss, "grad_norm": grad_norm, "trained_tokens": trained_tokens}),
            json!({"epoch": epoch, "tokens": work.0}),
            throughput.figures(&[work], seconds),
        ];
        if !data.validation.is_empty() && (step % checkpoint_every == 0 || step == schedule.steps) {
            let all = group.logprobs(Some(trainer.adapter()), &data.validation)?.concat();
            let loss = all.iter().map(|x| -f64::from(*x)).sum::<f64>() / all.len() as f64;
            run.progress.note(format!("step {step}: validation loss {loss:.4}"));
            figures.push(json!({"validation_loss": loss}));
        }
        let status = format!("loss {loss:.4}, {:.0} tokens/s", work.0 as f64 / seconds);
        stage.end_step(trainer, (status, figures))?;
        workers.check_cancellation(&stage)?;
        stage.check_divergence(trainer)
    });
    stage.finish(&trainer, result)
}
