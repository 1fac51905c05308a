//! Turns counts of FLOPs and of bytes moved into seconds. The estimates and the simulation share
//! this model: arithmetic and memory traffic never overlap, and each runs at half of its peak.

use arc_model::{Flops, Footprint, ModelConfig, Quantization, Runtime, Workload};
use arc_rollout::Capacity;
use arc_settings::Purpose;

use crate::hardware::{Card, Hardware};
use crate::teacher_model::TeacherModel;

/// The share of the peak FLOP/s and of the peak bandwidth that real work is taken to reach.
const EFFICIENCY: f64 = 0.5;
/// The share of a GPU's memory that vLLM takes by default.
const SERVER_MEMORY_SHARE: f64 = 0.9;

/// The peak speeds of one device.
#[derive(Clone, Copy)]
pub(super) struct DeviceSpeed {
    pub(super) flops: f64,
    /// In bytes per second.
    pub(super) bandwidth: f64,
}

/// The time that one device takes to train.
pub(super) struct TrainingCosts<'a> {
    hardware: Hardware<'a>,
    /// Has the memory budget, which decides how many activations are recomputed.
    runtime: Runtime,
    pub(super) flops: Flops,
    speed: DeviceSpeed,
}

/// The room and the speed of one sampler: a rank of the built-in sampler, or a server.
pub(super) struct SamplingCosts<'a> {
    hardware: Hardware<'a>,
    shape: ModelConfig,
    runtime: Runtime,
    flops: Flops,
    speed: DeviceSpeed,
    pub(super) capacity: Capacity,
}

impl DeviceSpeed {
    pub(super) fn of_card(card: Card) -> Self {
        Self { flops: card.flops, bandwidth: card.bandwidth }
    }

    /// The speeds of the card that is planned for, or else those measured on this machine.
    /// `devices.peak_tflops` overrides the FLOP/s of either.
    pub(super) fn of(hardware: Hardware) -> Self {
        let card = hardware.machine.imagined;
        let bandwidth = match card {
            Some(card) => card.bandwidth,
            None => arc_ops::measure_bandwidth(hardware.runtime().options().1),
        };
        let flops = match card {
            Some(card) if hardware.config.devices.peak_tflops.is_none() => card.flops,
            _ => hardware.peak_flops(),
        };
        Self { flops, bandwidth }
    }

    /// Where the result of [`DeviceSpeed::of`] comes from, and what is assumed of it.
    pub(super) fn describe(self, hardware: Hardware) -> String {
        let origin = match hardware.machine.imagined {
            Some(card) => format!("as an {} has", card.name),
            None => "as measured here".to_owned(),
        };
        let is_configured = hardware.config.devices.peak_tflops.is_some();
        let flops_origin = if is_configured { "as configured" } else { &origin };
        let percent = 100.0 * EFFICIENCY;
        let tflops = (self.flops / 1e9).round() / 1e3;
        let gigabytes = self.bandwidth / 1e9;
        format!(
            "{percent:.0}% of {tflops} TFLOP/s {flops_origin}, and of {gigabytes:.0} GB/s {origin}; \
             tools take no time"
        )
    }

    fn arithmetic_seconds(self, flops: f64) -> f64 {
        flops / (self.flops * EFFICIENCY)
    }

    fn traffic_seconds(self, bytes: f64) -> f64 {
        bytes / (self.bandwidth * EFFICIENCY)
    }
}

impl<'a> TrainingCosts<'a> {
    pub(super) fn new(hardware: Hardware<'a>, speed: DeviceSpeed) -> Self {
        let runtime = hardware.runtime();
        Self {
            hardware,
            runtime: runtime.with_memory_budget(hardware.memory_budget(runtime, None)),
            flops: Flops::new(hardware.shape, Some(hardware.config.lora.size())),
            speed,
        }
    }

    /// The time for `tokens` tokens that follow `prefix` tokens, without the time for the prefix.
    /// `targets` of the tokens have a loss. Recomputed activations are included.
    pub(super) fn seconds(&self, prefix: usize, tokens: usize, targets: usize) -> f64 {
        let config = self.hardware.config;
        let footprint = Footprint { config: self.hardware.shape, runtime: self.runtime };
        let keep = config.trainer.keep();
        let work = Workload { tokens, targets, longest: prefix + tokens, prefix, keep };
        let plan = footprint.plan(&work, config.lora.size(), None);

        let flops = self.flops.training(prefix, tokens, targets)
            + self.flops.recomputed(plan, prefix, tokens);
        self.speed.arithmetic_seconds(flops)
    }

    /// The time for episodes that have one prompt, and have each `written` so many tokens.
    pub(super) fn group_seconds(&self, prompt: usize, written: &[usize]) -> f64 {
        let training = |prefix, tokens, targets| self.seconds(prefix, tokens, targets);
        over_group(self.hardware.shape, prompt, written, training)
            + self.distillation_seconds(prompt, written)
    }

    /// The time of on-policy distillation's forward passes: the student's, and a local teacher's.
    fn distillation_seconds(&self, prompt: usize, written: &[usize]) -> f64 {
        let forward_seconds = |shape: &ModelConfig, flops: Flops| {
            let forward = |prefix, tokens, targets| flops.forward(prefix, tokens, targets);
            self.speed.arithmetic_seconds(over_group(shape, prompt, written, forward))
        };
        let student = || forward_seconds(self.hardware.shape, self.flops);
        match self.hardware.teacher {
            None => 0.0,
            Some(TeacherModel::Server) => student(),
            Some(TeacherModel::Checkpoint(_)) => 2.0 * student(),
            Some(TeacherModel::Separate(teacher)) => {
                student() + forward_seconds(&teacher.shape, Flops::new(&teacher.shape, None))
            }
        }
    }
}

/// The sum of `cost` over the passes of a group. `cost` takes the length of the prefix, the number of
/// tokens that follow it, and the number of targets.
fn over_group(
    shape: &ModelConfig,
    prompt: usize,
    written: &[usize],
    cost: impl Fn(usize, usize, usize) -> f64,
) -> f64 {
    let written = written.iter().copied();
    // Only the native back end computes a prompt once.
    if shape.shares_prefixes() {
        cost(0, prompt, 0) + written.map(|tokens| cost(prompt, tokens, tokens)).sum::<f64>()
    } else {
        written.map(|tokens| cost(0, prompt + tokens, tokens)).sum()
    }
}

impl<'a> SamplingCosts<'a> {
    /// A rank of the built-in sampler, with the memory that it has for `purpose`.
    pub(super) fn built_in(hardware: Hardware<'a>, speed: DeviceSpeed, purpose: Purpose) -> Self {
        let slots = hardware.config.sampler.max_episodes;
        Self {
            hardware,
            shape: hardware.shape.clone(),
            runtime: hardware.runtime(),
            flops: Flops::new(hardware.shape, Some(hardware.config.lora.size())),
            speed,
            capacity: Capacity { slots, tokens: hardware.cache_tokens(purpose) },
        }
    }

    /// A server, which is taken to sample as the built-in sampler does, from unquantised weights.
    pub(super) fn server(hardware: Hardware<'a>, speed: DeviceSpeed) -> Self {
        let settings = &hardware.config.servers;
        let shape = hardware.shape.clone().varied(Quantization::None, None);
        let footprint = Footprint { config: &shape, runtime: hardware.runtime() };

        let gpus = settings.gpus_each as f64;
        let server_bytes =
            (SERVER_MEMORY_SHARE * gpus * hardware.device.memory_bytes as f64) as u64;
        let tokens = server_bytes.saturating_sub(footprint.weights()) / footprint.cache(1);
        let capacity = Capacity {
            slots: settings.slots(true),
            tokens: (tokens as usize).max(2 * hardware.budget.max_tokens),
        };

        let speed = DeviceSpeed { flops: gpus * speed.flops, bandwidth: gpus * speed.bandwidth };
        Self { shape, capacity, ..Self::built_in(hardware, speed, Purpose::Eval) }
    }

    /// The time that one step takes to read the weights, with `rows` tokens in its batch.
    pub(super) fn weights_seconds(&self, rows: usize) -> f64 {
        let bytes = self.footprint().sampling_traffic(rows, self.hardware.config.lora.size());
        self.speed.traffic_seconds(bytes as f64)
    }

    /// The time to read this many tokens from the KV cache.
    pub(super) fn cache_seconds(&self, tokens: f64) -> f64 {
        self.speed.traffic_seconds(tokens * self.footprint().cache(1) as f64)
    }

    /// The time of the arithmetic for `tokens` tokens after `earlier` ones, with `draws` draws.
    pub(super) fn arithmetic_seconds(&self, earlier: usize, tokens: usize, draws: usize) -> f64 {
        self.speed.arithmetic_seconds(self.flops.forward(earlier, tokens, draws))
    }

    fn footprint(&self) -> Footprint<'_> {
        Footprint { config: &self.shape, runtime: self.runtime }
    }
}
