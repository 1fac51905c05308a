//! Cold-start SFT: imitate the assistant's tokens of each trace, and nothing else.

use std::ops::Range;
use std::time::Instant;

use anyhow::Result;
use arc_files::Fingerprint;
use arc_model::Adapter;
use arc_trainer::{Clipping, Sample, Schedule, Update};
use serde_json::json;

use crate::job::Job;
use crate::order::Order;
use crate::stage::Stage;

impl Job {
    /// Trains, or resumes training, the run's SFT adapter.
    pub fn sft(&self) -> Result<()> {
        let (run, lora, settings) = (&self.config.run, self.config.lora, &self.config.sft);
        let (samples, audit, tasks) = self.load_samples()?;
        let inputs = json!({
            "data": fingerprint(&samples),
            "seed": run.seed,
            "batch_size": settings.batch_size,
            "lora": lora,
        });
        let mut stage = Stage::open(self, "sft", &inputs, audit.harness())?;
        stage.record_tasks(tasks)?;
        let decoder = self.load_decoder()?;
        let mut trainer = stage.trainer(&decoder, || Ok(Adapter::new(&decoder, lora, run.seed)))?;

        let steps = self.sft_steps(samples.len());
        let (learning_rate, warmup, decay) =
            (settings.learning_rate, settings.warmup, settings.decay);
        let schedule = Schedule { learning_rate, warmup, decay, steps };
        let mut order = Order::new(samples.len(), run.seed);
        self.progress.begin("sft", stage.position.step.min(steps), steps);
        for step in stage.position.step + 1..=steps {
            let started = Instant::now();
            let places = batch_places(step, settings.batch_size, samples.len());
            let batch: Vec<Sample> =
                places.clone().map(|at| samples[order.at(at)].clone()).collect();
            let update = trainer.update(&batch, &Clipping::default(), schedule.at(step))?;

            let tokens: usize = batch.iter().map(|sample| sample.ids.len()).sum();
            let seconds = started.elapsed().as_secs_f64();
            stage.position.step = step;
            let Update { loss, grad_norm, trained_tokens, .. } = update;
            let learned =
                json!({"loss": loss, "grad_norm": grad_norm, "trained_tokens": trained_tokens});
            let epoch = places.end as f64 / samples.len() as f64;
            let read = json!({"epoch": epoch, "tokens": tokens, "seconds": seconds});
            stage.log(schedule.at(step), &[learned, read])?;
            let status = format!("loss {:.4}, {:.0} tokens/s", loss, tokens as f64 / seconds);
            self.progress.advance(step, status);
            if step % settings.checkpoint_every == 0 || step == steps {
                stage.checkpoint(&trainer)?;
            }
        }
        self.progress.end();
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
