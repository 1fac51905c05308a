//! A model on one device, and the memory that a rank may fill there.

use arc_model::{ModelConfig, Runtime};
use arc_rollout::Budget;
use arc_settings::Config;

use super::units::{BYTES_PER_GIB, MIB};
use crate::host::{Device, Machine};
use crate::job::Job;
use crate::teacher_model::TeacherModel;

/// The share of a GPU's memory that is planned with. The rest is for what the estimates leave out,
/// such as the libraries' workspaces.
const GPU_SHARE: f64 = 0.92;
/// The share of the host's memory that is planned with. The rest is for the sandbox and other programs.
const HOST_SHARE: f64 = 0.5;
/// What a process takes of a GPU before any tensor: CUDA's context and kernels, and NCCL's buffers.
pub(super) const PROCESS_ON_GPU: u64 = 1500 * MIB;
/// The same on a CPU: Python, libtorch, the tokenizer and the tasks.
pub(super) const PROCESS_ON_CPU: u64 = 300 * MIB;

/// A config's model on one device. No method loads the model.
#[derive(Clone, Copy)]
pub(crate) struct Hardware<'a> {
    pub(crate) config: &'a Config,
    /// The model's architecture and sizes.
    pub(crate) shape: &'a ModelConfig,
    /// The teacher of on-policy distillation, in work that has one.
    pub(crate) teacher: Option<&'a TeacherModel>,
    /// The size of an episode.
    pub(crate) budget: Budget,
    pub(crate) device: Device,
    pub(crate) machine: Machine,
}

impl<'a> Hardware<'a> {
    pub(crate) fn of(job: &'a Job) -> Self {
        Self {
            config: &job.config,
            shape: &job.model.shape,
            teacher: job.teacher.as_ref(),
            budget: job.budget,
            device: job.host.device,
            machine: job.host.machine,
        }
    }

    /// The hardware as the stages other than RL have it.
    pub(crate) fn without_teacher(self) -> Self {
        Self { teacher: None, ..self }
    }

    /// The number type, device and choice of kernels. The kernels are not loaded by this.
    pub(crate) fn runtime(&self) -> Runtime {
        Runtime::new(self.config.model.dtype, self.device.gpu)
            .with_kernels(self.config.model.kernels)
            .with_cache_dtype(self.config.sampler.cache_dtype)
    }

    /// One device's FLOP/s: `devices.peak_tflops`, or else the result of a short benchmark.
    pub(crate) fn peak_flops(&self) -> f64 {
        match self.config.devices.peak_tflops {
            Some(tflops) => tflops * 1e12,
            None => arc_ops::measure_flops(self.runtime().options()),
        }
    }

    /// The most tokens in a trace that SFT trains on.
    pub(crate) fn sft_max_tokens(&self) -> usize {
        self.config.sft.max_tokens.unwrap_or(self.budget.max_tokens)
    }

    /// The memory that one rank may fill on its device. Without `free_gpu_bytes`, no other program is
    /// taken to use the GPU.
    pub(super) fn usable_bytes(&self, free_gpu_bytes: Option<u64>) -> u64 {
        let device_bytes = self.device.memory_bytes;
        if let Some(gib) = self.config.devices.memory_gb {
            return device_bytes.min((gib * BYTES_PER_GIB) as u64);
        }
        if self.device.gpu.is_none() {
            return self.share_of_host(device_bytes);
        }
        // The free memory was measured with this process's CUDA context in place. The estimates count
        // that context, so it is added back.
        let available = match free_gpu_bytes {
            Some(free) => device_bytes.min(free + PROCESS_ON_GPU),
            None => device_bytes,
        };
        (available as f64 * GPU_SHARE) as u64
    }

    /// One rank's part of a host that has `host_bytes` of memory.
    pub(super) fn share_of_host(&self, host_bytes: u64) -> u64 {
        let devices = &self.config.devices;
        let configured_ranks = if self.device.gpu.is_some() {
            devices.sft.len().max(devices.rl.len())
        } else {
            devices.cpu_ranks
        };
        let ranks = configured_ranks.max(self.machine.ranks).max(1);
        (host_bytes as f64 * HOST_SHARE) as u64 / ranks as u64
    }
}
