//! The memory that a rank may fill, and its peak speed.

mod cards;
pub(crate) mod largest_pass;
mod memory;

use arc_model::{Flops, LoraSettings, ModelConfig, Runtime};
use arc_rollout::Budget;
use arc_settings::Config;
use arc_trainer::{Sample, training_flops};
use serde_json::{Value, json};

pub use self::cards::Card;
pub use self::memory::Peak;
use crate::host::{Device, Machine};
use crate::job::Job;

/// The rest is for what the plan does not count, such as the libraries' workspaces.
const GPU_SHARE: f64 = 0.92;
/// CUDA's context and kernels, and NCCL's buffers.
pub(crate) const PROCESS_ON_GPU: u64 = 1500 << 20;
/// The rest is for the sandbox and for other programs.
const HOST_SHARE: f64 = 0.5;

/// A config's model on one device. Its methods are arithmetic, and load nothing.
#[derive(Clone, Copy)]
pub(crate) struct Hardware<'a> {
    pub(crate) config: &'a Config,
    pub(crate) shape: &'a ModelConfig,
    pub(crate) budget: Budget,
    pub(crate) device: Device,
    pub(crate) machine: Machine,
}

/// Turns an update's time into its metrics of speed.
pub(crate) struct Throughput {
    pub(crate) flops: Flops,
    /// Of all ranks together.
    pub(crate) peak: f64,
}

impl<'a> Hardware<'a> {
    pub(crate) fn of(job: &'a Job) -> Self {
        Self {
            config: &job.config,
            shape: &job.model.shape,
            budget: job.budget,
            device: job.host.device,
            machine: job.host.machine,
        }
    }

    /// For arithmetic about the model: its kernels are not loaded.
    pub(crate) fn runtime(&self) -> Runtime {
        Runtime::new(self.config.model.dtype, self.device.gpu)
            .with_kernels(self.config.model.kernels)
    }

    /// All that one rank plans to have on its device.
    pub(crate) fn usable_bytes(&self, free_gpu_bytes: Option<u64>) -> u64 {
        let all = self.device.memory_bytes;
        match (self.config.devices.memory_gb, self.device.gpu) {
            (Some(gb), _) => all.min((gb * f64::from(1 << 30)) as u64),
            (None, Some(_)) => {
                // What is free lacks this process's own context, which is part of what it has.
                let ours = free_gpu_bytes.map_or(all, |free| all.min(free + PROCESS_ON_GPU));
                (ours as f64 * GPU_SHARE) as u64
            }
            (None, None) => self.share_of_host(all),
        }
    }

    /// One rank's part of the machine's memory.
    pub(crate) fn share_of_host(&self, bytes: u64) -> u64 {
        let devices = &self.config.devices;
        let on_gpus = devices.sft.len().max(devices.rl.len());
        let ranks = if self.device.gpu.is_some() { on_gpus } else { devices.cpu_ranks };
        (bytes as f64 * HOST_SHARE) as u64 / ranks.max(self.machine.ranks).max(1) as u64
    }

    /// One device's floating-point operations a second, as configured or else as measured now.
    pub(crate) fn peak_flops(&self) -> f64 {
        let configured = self.config.devices.peak_tflops.map(|tflops| tflops * 1e12);
        configured.unwrap_or_else(|| arc_ops::measure_flops(self.runtime().options()))
    }

    pub(crate) fn sft_max_tokens(&self) -> usize {
        self.config.sft.max_tokens.unwrap_or(self.budget.max_tokens)
    }
}

impl Throughput {
    /// Measures the device's peak, unless the config gives it.
    pub(crate) fn measure(job: &Job, lora: LoraSettings) -> Self {
        let peak = Hardware::of(job).peak_flops() * job.host.followers.ranks() as f64;
        Self { flops: Flops::new(&job.model.shape, Some(lora)), peak }
    }

    /// The tokens and the least FLOPs of training on the samples.
    pub(crate) fn work(&self, samples: &[Sample]) -> (usize, f64) {
        (samples.iter().map(|sample| sample.ids.len()).sum(), training_flops(samples, self.flops))
    }

    pub(crate) fn figures(&self, work: &[(usize, f64)], seconds: f64) -> Value {
        let (tokens, flops) = work.iter().fold((0, 0.0), |sum, one| (sum.0 + one.0, sum.1 + one.1));
        let seconds = seconds.max(1e-9);
        json!({"tokens_per_second": tokens as f64 / seconds, "mfu": flops / seconds / self.peak})
    }
}
