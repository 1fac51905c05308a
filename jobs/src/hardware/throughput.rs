//! The speed of training, in tokens per second and as model FLOPs utilisation (MFU).

use arc_model::{Flops, LoraSettings};
use arc_trainer::{Sample, training_flops};
use serde_json::{Value, json};

use super::device::Hardware;
use crate::job::Job;

pub(crate) struct Throughput {
    flops: Flops,
    /// The peak FLOP/s of all ranks together.
    peak_flops: f64,
}

impl Throughput {
    /// Measures the device's peak, unless the config gives it.
    pub(crate) fn measure(job: &Job, lora: LoraSettings) -> Self {
        let peak_flops = Hardware::of(job).peak_flops() * job.host.followers.ranks() as f64;
        Self { flops: Flops::new(&job.model.shape, Some(lora)), peak_flops }
    }

    /// The tokens and the least FLOPs of training on `samples`.
    pub(crate) fn work(&self, samples: &[Sample]) -> (usize, f64) {
        let tokens = samples.iter().map(|sample| sample.ids.len()).sum();
        (tokens, training_flops(samples, self.flops))
    }

    /// The metrics of an update that took `seconds`. `work` has [`Throughput::work`] of each batch.
    pub(crate) fn figures(&self, work: &[(usize, f64)], seconds: f64) -> Value {
        let mut tokens = 0;
        let mut flops = 0.0;
        for (batch_tokens, batch_flops) in work {
            tokens += batch_tokens;
            flops += batch_flops;
        }
        let seconds = seconds.max(1e-9);
        let mfu = flops / seconds / self.peak_flops;
        json!({"tokens_per_second": tokens as f64 / seconds, "mfu": mfu})
    }
}
