//! Cold-start SFT: imitate the assistant's tokens of each trace, and nothing else.

use std::ops::Range;
use std::time::Instant;

use anyhow::Result;
use arc_files::Fingerprint;
use arc_model::Adapter;
use arc_trainer::{Objective, Sample, Schedule, Update};
use serde_json::json;

use crate::job::Job;
use crate::order::Order;
use crate::samples::SftData;
use crate::stage::{Position, Stage, Step};

impl Job {
    /// Trains, or resumes training, the run's SFT adapter.
    pub fn sft(&self) -> Result<()> {
        let (run, lora, settings) = (&self.config.run, self.config.lora, &self.config.sft);
        let data = self.load_samples()?;
        self.progress.note(data.summary());
        let SftData { training: samples, shares, validation, audit, tasks } = data;
        let inputs = json!({
            "data": fingerprint(&samples),
            "samples per epoch": shares.iter().map(|share| share.per_epoch).collect::<Vec<_>>(),
            "seed": run.seed,
            "batch_size": settings.batch_size,
            "lora": lora,
        });
        let mut stage = Stage::open(self, "sft", &inputs, audit.harness())?;
        stage.record_tasks(tasks)?;
        let decoder = self.load_decoder()?;
        let workers = self.workers(&decoder);
        let mut trainer = stage.trainer(&decoder, || Ok(Adapter::new(&decoder, lora, run.seed)))?;

        let throughput = self.throughput(lora);
        let mut order = Order::new(&shares, run.seed);
        let epoch = order.epoch_length();
        let steps = self.sft_steps(epoch);
        let (learning_rate, warmup, decay) =
            (settings.learning_rate, settings.warmup, settings.decay);
        let schedule = Schedule { learning_rate, warmup, decay, steps };
        stage.run(
            &mut trainer,
            schedule,
            settings.checkpoint_every,
            |trainer, &mut Position { step, .. }| {
                let started = Instant::now();
                let places = batch_places(step, settings.batch_size, epoch);
                let batch: Vec<Sample> =
                    places.clone().map(|at| samples[order.at(at)].clone()).collect();
                let update = workers.measure(trainer, &batch, Objective::default())?;
                trainer.apply(&update, schedule.at(step));

                let Update { loss, grad_norm, trained_tokens, .. } = update;
                let (seconds, work) = (started.elapsed().as_secs_f64(), throughput.work(&batch));
                let (tokens, speed) = (work.0, work.0 as f64 / seconds);
                let mut figures = vec![
                    json!({"loss": loss, "grad_norm": grad_norm, "trained_tokens": trained_tokens}),
                    json!({"epoch": places.end as f64 / epoch as f64, "tokens": tokens}),
                    throughput.figures(&[work], seconds),
                ];
                if !validation.is_empty()
                    && (step % settings.checkpoint_every == 0 || step == steps)
                {
                    let all = workers.logprobs(Some(trainer.adapter()), &validation)?.concat();
                    let loss = all.iter().map(|x| -f64::from(*x)).sum::<f64>() / all.len() as f64;
                    self.progress.note(format!("step {step}: validation loss {loss:.4}"));
                    figures.push(json!({"validation_loss": loss}));
                }
                Ok(Step { status: format!("loss {loss:.4}, {speed:.0} tokens/s"), figures })
            },
        )?;
        stage.finish(&trainer)
    }

    pub(crate) fn sft_steps(&self, samples: usize) -> u64 {
        let per_epoch = samples.div_ceil(self.config.sft.batch_size) as f64;
        self.config.sft.steps.unwrap_or((self.config.sft.epochs * per_epoch).ceil() as u64)
    }
}

/// A step's places in the order. An epoch's last batch may be short: it sees each sample once.
fn batch_places(step: u64, batch_size: usize, samples: usize) -> Range<u64> {
    let (batch_size, samples) = (batch_size as u64, samples as u64);
    let per_epoch = samples.div_ceil(batch_size);
    let (epoch_start, first) =
        ((step - 1) / per_epoch * samples, (step - 1) % per_epoch * batch_size);
    epoch_start + first..epoch_start + samples.min(first + batch_size)
}

fn fingerprint(samples: &[Sample]) -> String {
    Fingerprint::of(samples.iter().map(|sample| {
        let tokens = sample.ids.iter().zip(&sample.weights);
        tokens
            .flat_map(|(id, weight)| [id.to_le_bytes(), weight.to_le_bytes()])
            .flatten()
            .collect::<Vec<u8>>()
    }))
}
