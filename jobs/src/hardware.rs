//! How a job uses its device: the kernels, the memory that training may fill, and the speed.

use anyhow::Result;
use arc_files::bad_input;
use arc_model::{Flops, KernelChoice, LoraSettings, Runtime};
use arc_trainer::{Sample, training_flops};
use serde_json::{Value, json};

use crate::job::Job;

/// The rest is for the gaps between allocations, and for what the plan does not count.
const GPU_SHARE: f64 = 0.92;
/// The rest is for the sandbox and for other programs.
const HOST_SHARE: f64 = 0.5;

/// What only the program around a job can tell of the machine, or do on it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Machine {
    /// Its memory, which its ranks share. With 0, nothing is offloaded unless the config says so.
    pub host_bytes: u64,
    /// The ranks on it, if a launcher has said.
    pub ranks: usize,
    /// What other programs have left of this process's GPU.
    pub free_gpu_bytes: fn() -> Option<u64>,
    /// Registers the Triton kernels, for Triton's interpreter if the flag is set.
    pub load_triton: fn(bool) -> Result<()>,
    /// The device is not there, so nothing can be measured on it.
    pub is_imagined: bool,
}

impl Default for Machine {
    fn default() -> Self {
        Self {
            host_bytes: 0,
            ranks: 1,
            free_gpu_bytes: || None,
            load_triton: |_| anyhow::bail!("this program has no Python"),
            is_imagined: false,
        }
    }
}

/// Turns an update's time into its metrics of speed.
pub(crate) struct Throughput {
    flops: Flops,
    /// Of all ranks together.
    peak: f64,
}

impl Job {
    /// The same job, told about its machine.
    pub fn on(mut self, machine: Machine) -> Self {
        self.machine = machine;
        self
    }

    /// For arithmetic about the model. [`Job::start_runtime`] gives one to compute with.
    pub(crate) fn runtime(&self) -> Runtime {
        Runtime::new(self.config.model.dtype, self.device.gpu)
            .with_kernels(self.config.model.kernels)
    }

    /// Loads the kernels, tries them on the device, and sets the memory that training may fill.
    pub(crate) fn start_runtime(&self) -> Result<Runtime> {
        let (mut runtime, free_bytes) = (self.runtime(), (self.machine.free_gpu_bytes)());
        if runtime.uses_triton()
            && let Err(cause) = (self.machine.load_triton)(!runtime.is_gpu())
        {
            let message = format!("cannot load the Triton kernels: {cause:#}");
            if self.config.model.kernels == KernelChoice::Triton {
                return Err(bad_input(message, "install `triton`, or leave out `model.kernels`"));
            }
            self.progress.warn(format!("{message}; libtorch's plain operators are slower"));
            runtime = runtime.without_kernels();
        }
        let runtime = runtime.verified(&self.shape, self.progress.warner());
        Ok(runtime.with_memory_budget(self.memory_budget(runtime, free_bytes)))
    }

    /// All that one rank plans to have on its device.
    pub(crate) fn usable_bytes(&self, free_gpu_bytes: Option<u64>) -> u64 {
        let all = self.device.memory_bytes;
        match (self.config.devices.memory_gb, self.device.gpu) {
            (Some(gb), _) => all.min((gb * f64::from(1 << 30)) as u64),
            (None, Some(_)) => (free_gpu_bytes.unwrap_or(all).min(all) as f64 * GPU_SHARE) as u64,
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

    pub(crate) fn throughput(&self, lora: LoraSettings) -> Throughput {
        let peak = self.peak_flops() * self.followers.ranks() as f64;
        Throughput { flops: Flops::new(&self.shape, Some(lora)), peak }
    }
}

impl Throughput {
    /// The tokens and the least arithmetic of training on the samples.
    pub(crate) fn work(&self, samples: &[Sample]) -> (usize, f64) {
        (samples.iter().map(|sample| sample.ids.len()).sum(), training_flops(samples, self.flops))
    }

    pub(crate) fn figures(&self, work: &[(usize, f64)], seconds: f64) -> Value {
        let (tokens, flops) = work.iter().fold((0, 0.0), |sum, one| (sum.0 + one.0, sum.1 + one.1));
        let seconds = seconds.max(1e-9);
        json!({"tokens_per_second": tokens as f64 / seconds, "mfu": flops / seconds / self.peak})
    }
}
