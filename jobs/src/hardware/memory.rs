//! Estimates the peak memory of SFT, RL and sampling on one device, and says which settings to change
//! if a peak does not fit.

use std::collections::BTreeMap;

use arc_model::{
    Footprint, MemoryBudget, MemoryPlan, ModelConfig, Quantization, Runtime, SavedTensors, Workload,
};
use arc_settings::{LeftToPlan, Purpose};
use arc_trainer::TrainerSettings;
use serde::Serialize;

use super::device::{Hardware, PROCESS_ON_CPU, PROCESS_ON_GPU};
use super::largest_pass::{self, of_equal_rows, within_limits};
use super::units::{BYTES_PER_GIB, MIB};
use crate::datasets::sft_data::SftData;
use crate::teacher_model::TeacherModel;

/// The fp32 buffers of the adapter's size that SFT keeps: the adapter, its gradient, and AdamW's two
/// moments.
const SFT_BUFFERS: u64 = 4;
/// The advice suggests no smaller micro-batches than this.
const MIN_MICRO_BATCH_TOKENS: usize = 512;
/// The advice suggests no shorter sequences than this.
const MIN_SEQUENCE_TOKENS: usize = 256;

/// Bytes by what they hold, such as `weights` or `cache`.
pub(super) type MemoryParts = BTreeMap<&'static str, u64>;

/// The most memory that one kind of work takes on a device.
#[derive(Clone, Debug, Serialize)]
pub struct Peak {
    /// `sft`, `rl` for RL's updates, or `sampling`.
    pub work: &'static str,
    /// The length of the longest sequence.
    pub tokens: usize,
    /// The sum of `parts`.
    pub bytes: u64,
    /// Bytes by what they hold, such as `weights` or `cache`.
    pub parts: BTreeMap<&'static str, u64>,
    /// For training, how many layers recompute or offload their activations.
    pub layers: Option<MemoryPlan>,
    /// What a GPU offloads to the host's memory. It is not part of `bytes`.
    pub host_bytes: u64,
    /// The number of ranks that the weights are sharded over. With 1, each rank holds all weights.
    pub shards: usize,
    /// The settings to change, if the peak does not fit the device.
    pub advice: Option<String>,
}

/// The settings that decide memory. They start as the config's, and the advice tries other values.
#[derive(Clone, Copy)]
pub(super) struct Knobs {
    trainer: TrainerSettings,
    left_to_plan: LeftToPlan,
    quantization: Quantization,
    teacher_quantization: Quantization,
    /// The length of the longest sequence.
    pub(super) max_tokens: usize,
    /// `sampler.memory_gb` in bytes, or 0 for whatever a GPU has free.
    pub(super) sampler_bytes: usize,
}

/// The memory that one kind of work needs under given knobs. The fields are as in [`Peak`].
struct MemoryNeeds {
    parts: MemoryParts,
    layers: Option<MemoryPlan>,
    host_bytes: u64,
}

/// A change of the config that saves memory.
#[derive(Clone, Copy)]
enum Remedy {
    SmallerCache,
    SmallerMicroBatches,
    Recompute,
    Offload,
    QuantizeTeacher,
    Quantize,
    ShorterSequences,
}

impl Remedy {
    const CHEAPEST_FIRST: [Self; 7] = [
        Self::SmallerCache,
        Self::SmallerMicroBatches,
        Self::Recompute,
        Self::Offload,
        Self::QuantizeTeacher,
        Self::Quantize,
        Self::ShorterSequences,
    ];
}

impl Hardware<'_> {
    /// The memory that training may fill with activations. It is `None` if the config itself says
    /// which activations are recomputed or offloaded.
    pub(crate) fn memory_budget(
        &self,
        runtime: Runtime,
        free_gpu_bytes: Option<u64>,
    ) -> Option<MemoryBudget> {
        self.budget_under(self.knobs(), runtime, free_gpu_bytes)
    }

    fn budget_under(
        &self,
        knobs: Knobs,
        runtime: Runtime,
        free_gpu_bytes: Option<u64>,
    ) -> Option<MemoryBudget> {
        if !knobs.left_to_plan.recompute || knobs.trainer.offload {
            return None;
        }
        let shape = self.shape_under(knobs);
        let footprint = Footprint { config: &shape, runtime };
        let fixed: u64 = self.fixed_parts(knobs, footprint, self.rl_buffers()).values().sum();

        // The gaps that the longest pass leaves in the allocator remain for all later passes.
        let longest_pass =
            self.sft_max_tokens().max(self.budget.max_tokens).max(knobs.trainer.micro_batch_tokens);
        let taken = fixed + footprint.gaps(longest_pass);
        let device_bytes = self.usable_bytes(free_gpu_bytes).saturating_sub(taken);

        let may_offload = knobs.left_to_plan.offload && runtime.is_gpu();
        let host_bytes = if may_offload { self.share_of_host(self.machine.host_bytes) } else { 0 };
        Some(MemoryBudget::new(device_bytes, host_bytes))
    }

    /// The knobs as the config sets them.
    pub(super) fn knobs(&self) -> Knobs {
        let takes_free_memory = self.config.left_to_plan.cache && self.device.gpu.is_some();
        let configured_bytes = (self.config.sampler.memory_gb * BYTES_PER_GIB) as usize;
        Knobs {
            trainer: self.config.trainer,
            left_to_plan: self.config.left_to_plan,
            quantization: self.config.model.quantization,
            teacher_quantization: self.config.rl.distill.quantization,
            max_tokens: self.budget.max_tokens,
            sampler_bytes: if takes_free_memory { 0 } else { configured_bytes },
        }
    }

    /// The model, with its weights quantised as `knobs` say.
    pub(super) fn shape_under(&self, knobs: Knobs) -> ModelConfig {
        self.shape.clone().varied(knobs.quantization, None)
    }

    /// The teacher's model as `knobs` say, if the device holds one beside the student's.
    fn teacher_shape_under(&self, knobs: Knobs) -> Option<ModelConfig> {
        let teacher = self.teacher?.separate()?;
        Some(teacher.shape.clone().varied(knobs.teacher_quantization, None))
    }

    /// The sizes of the model's tensors, as the config has the model.
    pub(crate) fn footprint(&self) -> Footprint<'_> {
        Footprint { config: self.shape, runtime: self.runtime() }
    }

    /// The number of training ranks that the weights are sharded over: all `ranks`, or 1. By default
    /// they are sharded if a whole episode does not fit beside them, even with activation checkpointing
    /// in every layer.
    pub(crate) fn shards(&self, ranks: usize) -> usize {
        let overflows = || {
            let tokens = self.budget.max_tokens;
            let keep = SavedTensors::Input;
            let work = Workload { tokens, targets: tokens, longest: tokens, prefix: 0, keep };
            let size = Footprint { config: self.shape, runtime: self.runtime() };
            let fixed: u64 = self.fixed_parts(self.knobs(), size, self.rl_buffers()).values().sum();
            fixed + size.kept(&work) + size.working(&work, self.config.lora.size())
                > self.usable_bytes(None)
        };
        let is_sharded =
            self.shape.can_be_sharded() && self.config.model.shard.unwrap_or_else(overflows);
        if is_sharded { ranks.max(1) } else { 1 }
    }

    /// The fp32 buffers of the adapter's size that RL keeps: SFT's, and the reference policy of a KL
    /// term.
    pub(super) fn rl_buffers(&self) -> u64 {
        SFT_BUFFERS + u64::from(self.config.rl.kl > 0.0)
    }

    /// The peaks of SFT, of RL's updates and of sampling.
    pub(crate) fn peaks(&self, data: Option<&SftData>) -> Vec<Peak> {
        vec![
            self.without_teacher().sft_peak(data),
            self.rl_peak(self.placement().rl),
            self.for_sampling(self.planned_sampling()).sampling_peak(),
        ]
    }

    /// Without `data`, every sample is taken to have the greatest allowed length.
    fn sft_peak(&self, data: Option<&SftData>) -> Peak {
        let config = self.config;
        let largest = match data {
            Some(data) => largest_pass::of_sft(data, config, self.shape),
            None => of_equal_rows(config.sft.batch_size, 0, self.sft_max_tokens(), config.trainer),
        };
        let needs = |hardware: &Hardware, knobs: Knobs| {
            let pass = within_limits(largest, knobs.max_tokens, knobs.trainer);
            hardware.training_needs(knobs, pass, SFT_BUFFERS)
        };
        let knobs = Knobs { max_tokens: largest.longest, ..self.knobs() };
        self.peak("sft", self.shards_on(self.placement().sft), knobs, &needs)
    }

    /// Every rollout of a group is taken to have the greatest allowed length.
    pub(crate) fn rl_peak(&self, trainers: usize) -> Peak {
        let config = self.config;
        let needs = |hardware: &Hardware, knobs: Knobs| {
            // A shared prompt costs more than other tokens. Few are longer than this.
            let prefix = if self.shape.shares_prefixes() { knobs.max_tokens / 4 } else { 0 };
            let row_tokens = knobs.max_tokens - prefix;
            let pass = of_equal_rows(config.rl.group_size, prefix, row_tokens, knobs.trainer);
            hardware.training_needs(knobs, pass, self.rl_buffers())
        };
        // The built-in sampler needs all weights on each rank.
        let has_servers = config.samples_on_servers(Purpose::Rl);
        let shards = if has_servers { self.shards_on(trainers) } else { 1 };
        self.peak("rl", shards, self.knobs(), &needs)
    }

    fn sampling_peak(&self) -> Peak {
        let needs = |hardware: &Hardware, knobs: Knobs| {
            let memory = hardware.divide_for_sampling(knobs, hardware.planned_sampling(), None);
            MemoryNeeds { parts: memory.parts, layers: None, host_bytes: 0 }
        };
        self.peak("sampling", 1, self.knobs(), &needs)
    }

    /// [`Hardware::shards`] for a stage that has `gpus` GPUs, or else runs on the CPU's ranks.
    fn shards_on(&self, gpus: usize) -> usize {
        self.shards(if self.device.gpu.is_some() { gpus } else { self.config.devices.cpu_ranks })
    }

    /// The memory of one forward and backward pass, with `buffers` fp32 buffers of the adapter's size.
    fn training_needs(&self, knobs: Knobs, work: Workload, buffers: u64) -> MemoryNeeds {
        let budget = self.budget_under(knobs, self.runtime(), None);
        let runtime = self.runtime().with_memory_budget(budget);
        let shape = self.shape_under(knobs);
        let footprint = Footprint { config: &shape, runtime };
        let lora = self.config.lora.size();
        let plan = footprint.plan(&work, lora, None);
        let pass = footprint.pass(&work, lora, [plan; 2]);

        let mut parts = self.fixed_parts(knobs, footprint, buffers);
        parts.insert("kept", pass.kept);

        // The teacher's forward pass comes before the student keeps anything.
        let teacher_working = self
            .teacher_shape_under(knobs)
            .map_or(0, |shape| Footprint { config: &shape, runtime }.working(&work, lora));
        parts.insert("working", pass.working.max(teacher_working.saturating_sub(pass.kept)));
        if runtime.is_gpu() {
            // If this pass must recompute or offload, a shorter pass keeps more, and fills the budget.
            let fills_budget = runtime.memory_budget().is_some() && plan != MemoryPlan::default();
            let unused = self.usable_bytes(None).saturating_sub(parts.values().sum());
            let gaps = footprint.gaps(work.tokens + work.prefix);
            parts.insert("slack", if fills_budget { unused.max(gaps) } else { gaps });
        }
        MemoryNeeds { parts, layers: Some(plan), host_bytes: pass.on_host }
    }

    /// The memory that does not depend on the work, with `buffers` fp32 buffers of the adapter's size.
    pub(super) fn fixed_parts(
        &self,
        knobs: Knobs,
        footprint: Footprint,
        buffers: u64,
    ) -> MemoryParts {
        let process = if footprint.runtime.is_gpu() { PROCESS_ON_GPU } else { PROCESS_ON_CPU };
        let adapter = footprint.adapter(self.config.lora.size());
        let mut parts: MemoryParts = [
            ("process", process),
            ("weights", footprint.weights()),
            ("adapter", buffers * adapter),
        ]
        .into();

        if let Some(shape) = self.teacher_shape_under(knobs) {
            parts.insert("teacher", Footprint { config: &shape, ..footprint }.weights());
        } else if matches!(self.teacher, Some(TeacherModel::Checkpoint(_))) {
            parts.insert("teacher", adapter);
        }
        parts
    }

    /// Evaluates `needs` for a rank that holds one of `shards` parts of the weights.
    fn peak(
        &self,
        work: &'static str,
        shards: usize,
        knobs: Knobs,
        needs: &dyn Fn(&Hardware, Knobs) -> MemoryNeeds,
    ) -> Peak {
        let shape = self.shape.clone().sharded(shards);
        let rank = Hardware { shape: &shape, ..*self };
        let MemoryNeeds { parts, layers, host_bytes } = needs(&rank, knobs);
        let bytes: u64 = parts.values().sum();

        let advice = (bytes > self.device.memory_bytes).then(|| {
            let length_key = if work == "sft" { "sft.max_tokens" } else { "episode.max_tokens" };
            self.advice(length_key, knobs, &|knobs| needs(&rank, knobs).parts.values().sum())
        });
        Peak { work, tokens: knobs.max_tokens, bytes, parts, layers, host_bytes, shards, advice }
    }

    /// The changes of settings that make a peak fit the device. `bytes` gives the peak under any knobs.
    /// `length_key` is the config key that limits the length of this work's sequences.
    ///
    /// Each [`Remedy`] is tried in turn, and is kept if it saves memory.
    fn advice(&self, length_key: &str, mut knobs: Knobs, bytes: &dyn Fn(Knobs) -> u64) -> String {
        let fits = |knobs: Knobs| bytes(knobs) <= self.device.memory_bytes;
        let mut changes = Vec::new();
        for remedy in Remedy::CHEAPEST_FIRST {
            let mut next = knobs;
            // Halves one knob until the peak fits, but not below `minimum`. Returns its new value.
            let mut lower = |knob: fn(&mut Knobs) -> &mut usize, minimum: usize| {
                while !fits(next) && *knob(&mut next) / 2 >= minimum {
                    *knob(&mut next) /= 2;
                }
                *knob(&mut next)
            };
            let setting = match remedy {
                Remedy::SmallerCache => {
                    let one_episode = self.footprint().cache(knobs.max_tokens) as usize;
                    let sampler_bytes = lower(|knobs| &mut knobs.sampler_bytes, one_episode);
                    format!("sampler.memory_gb = {}", gib_rounded_up(sampler_bytes))
                }
                Remedy::SmallerMicroBatches => {
                    let tokens = lower(
                        |knobs| &mut knobs.trainer.micro_batch_tokens,
                        MIN_MICRO_BATCH_TOKENS,
                    );
                    format!("trainer.micro_batch_tokens = {tokens}")
                }
                Remedy::Recompute => {
                    next.trainer.recompute = true;
                    next.left_to_plan.recompute = false;
                    "trainer.recompute = true".to_owned()
                }
                Remedy::Offload => {
                    next.trainer.offload = true;
                    "trainer.offload = true".to_owned()
                }
                Remedy::QuantizeTeacher => {
                    if !self.teacher_shape_under(knobs).is_some_and(|it| it.can_be_quantized()) {
                        continue;
                    }
                    next.teacher_quantization = Quantization::Nf4;
                    r#"rl.distill.quantization = "nf4""#.to_owned()
                }
                Remedy::Quantize if !self.shape.can_be_quantized() => continue,
                Remedy::Quantize => {
                    next.quantization = Quantization::Nf4;
                    r#"model.quantization = "nf4""#.to_owned()
                }
                Remedy::ShorterSequences => {
                    let tokens = lower(|knobs| &mut knobs.max_tokens, MIN_SEQUENCE_TOKENS);
                    format!("{length_key} = {tokens}")
                }
            };

            if bytes(next) < bytes(knobs) {
                changes.push(format!("`{setting}`"));
                knobs = next;
            }
            if fits(knobs) {
                return format!("set {}", changes.join(" and "));
            }
        }
        if self.teacher_shape_under(knobs).is_some() {
            return "run the teacher on a server, and set `rl.distill.url`".to_owned();
        }
        "choose a smaller model or a larger device, or for training set `model.shard` with more \
         GPUs in `[devices]`"
            .to_owned()
    }
}

/// A size in GiB, rounded up to two decimals.
fn gib_rounded_up(bytes: usize) -> f64 {
    const MIB_PER_HUNDREDTH: f64 = 10.24;
    let mib = bytes.div_ceil(MIB as usize);
    (mib as f64 / MIB_PER_HUNDREDTH).ceil() / 100.0
}
