//! The peak memory of a config's work on one device, and what to change if it is too much.

use std::collections::BTreeMap;

use anyhow::Result;
use arc_data::files::bad_input;
use arc_model::{
    Footprint, MemoryBudget, MemoryPlan, PAGE_TOKENS, Quantization, Runtime, SavedTensors, Workload,
};
use arc_settings::{LeftToPlan, Purpose};
use arc_trainer::TrainerSettings;
use serde::Serialize;

use crate::datasets::SftData;
use crate::hardware::largest_pass::{self, of_equal_rows, within_limits};
use crate::hardware::{Hardware, PROCESS_ON_GPU};

const MIB: u64 = 1 << 20;
/// Python, libtorch, the tokenizer and the tasks.
const PROCESS_ON_CPU: u64 = 300 * MIB;
/// The adapter, its gradient, and AdamW's two means.
const SFT_BUFFERS: u64 = 4;

/// The most memory that one kind of work takes on a device.
#[derive(Clone, Debug, Serialize)]
pub struct Peak {
    /// `sft`, `rl` for its updates, or `sampling`.
    pub work: &'static str,
    /// The longest sequence.
    pub tokens: usize,
    pub bytes: u64,
    pub parts: BTreeMap<&'static str, u64>,
    /// For training, how many layers recompute or offload.
    pub layers: Option<MemoryPlan>,
    /// What a GPU offloads to the host's memory, beside `bytes`.
    pub host_bytes: u64,
    /// The ranks that share the weights. With 1, each holds them all.
    pub shards: usize,
    /// What to change, if it does not fit.
    pub advice: Option<String>,
}

/// The settings that decide memory.
#[derive(Clone, Copy)]
struct Knobs {
    trainer: TrainerSettings,
    left_to_plan: LeftToPlan,
    quantization: Quantization,
    max_tokens: usize,
    /// `sampler.memory_gb`, or 0 for what a GPU has free.
    sampler_bytes: usize,
}

/// How the built-in sampler of one rank divides its memory.
#[derive(Clone, Copy)]
pub(crate) struct SamplerMemory {
    pub(crate) cache_tokens: usize,
    /// Of the weights.
    pub(crate) has_copy: bool,
}

struct Needs {
    parts: BTreeMap<&'static str, u64>,
    layers: Option<MemoryPlan>,
    host_bytes: u64,
}

impl Hardware<'_> {
    /// What training may fill with activations, unless the config says what to keep.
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
        let size =
            Footprint { config: &self.shape.clone().varied(knobs.quantization, None), runtime };
        let fixed: u64 = self.fixed_parts(size, self.rl_buffers()).values().sum();
        let may_offload = knobs.left_to_plan.offload && runtime.is_gpu();
        let host_bytes = if may_offload { self.share_of_host(self.machine.host_bytes) } else { 0 };
        // A long pass leaves its gaps to all later ones.
        let longest_pass =
            self.sft_max_tokens().max(self.budget.max_tokens).max(knobs.trainer.micro_batch_tokens);
        let taken = fixed + size.gaps(longest_pass);
        let budget =
            MemoryBudget::new(self.usable_bytes(free_gpu_bytes).saturating_sub(taken), host_bytes);
        (knobs.left_to_plan.recompute && !knobs.trainer.offload).then_some(budget)
    }

    fn knobs(&self) -> Knobs {
        Knobs {
            trainer: self.config.trainer,
            left_to_plan: self.config.left_to_plan,
            quantization: self.config.model.quantization,
            max_tokens: self.budget.max_tokens,
            sampler_bytes: match self.config.left_to_plan.cache && self.device.gpu.is_some() {
                true => 0,
                false => (self.config.sampler.memory_gb * f64::from(1 << 30)) as usize,
            },
        }
    }

    /// How many of so many training ranks share the weights: all or one. By default they do if a
    /// whole episode does not fit beside the weights, though every layer is checkpointed.
    pub(crate) fn shards(&self, ranks: usize) -> usize {
        let overflows = || {
            let (tokens, keep) = (self.budget.max_tokens, SavedTensors::Input);
            let work = Workload { tokens, targets: tokens, longest: tokens, prefix: 0, keep };
            let size = Footprint { config: self.shape, runtime: self.runtime() };
            let fixed: u64 = self.fixed_parts(size, self.rl_buffers()).values().sum();
            fixed + size.kept(&work) + size.working(&work, self.config.lora.size())
                > self.usable_bytes(None)
        };
        let is_sharded =
            !self.shape.is_native() && self.config.model.shard.unwrap_or_else(overflows);
        if is_sharded { ranks.max(1) } else { 1 }
    }

    /// SFT's, and the reference of a KL term.
    fn rl_buffers(&self) -> u64 {
        SFT_BUFFERS + u64::from(self.config.rl.kl > 0.0)
    }

    /// Without data, SFT's samples are taken to be as long as they may be.
    pub(crate) fn peaks(&self, data: Option<&SftData>) -> Vec<Peak> {
        let config = self.config;
        let knobs = self.knobs();
        let sft_pass = match data {
            Some(data) => largest_pass::of_sft(data, config, self.shape),
            None => of_equal_rows(config.sft.batch_size, 0, self.sft_max_tokens(), knobs.trainer),
        };
        let sft_knobs = Knobs { max_tokens: sft_pass.longest, ..knobs };
        let sft = |hardware: &Hardware, knobs: Knobs| {
            let pass = within_limits(sft_pass, knobs.max_tokens, knobs.trainer);
            hardware.training(knobs, pass, SFT_BUFFERS)
        };

        let rl = |hardware: &Hardware, knobs: Knobs| {
            // A shared prompt costs more than other tokens. Few are longer than this.
            let prefix = if self.shape.is_native() { knobs.max_tokens / 4 } else { 0 };
            let row_tokens = knobs.max_tokens - prefix;
            let pass = of_equal_rows(config.rl.group_size, prefix, row_tokens, knobs.trainer);
            hardware.training(knobs, pass, self.rl_buffers())
        };
        let shards = |gpus: usize| {
            self.shards(if self.device.gpu.is_some() { gpus } else { config.devices.cpu_ranks })
        };
        let has_servers = config.samples_on_servers(Purpose::Rl);
        let rl_shards = if has_servers { shards(self.placement().rl) } else { 1 };
        let sft_shards = shards(self.placement().sft);
        vec![
            self.peak("sft", sft_shards, sft_knobs, &sft),
            self.peak("rl", rl_shards, knobs, &rl),
            self.peak("sampling", 1, knobs, &|on, knobs| on.sampling(knobs)),
        ]
    }

    /// With so many fp32 buffers of the adapter's size.
    fn training(&self, knobs: Knobs, work: Workload, buffers: u64) -> Needs {
        let runtime =
            self.runtime().with_memory_budget(self.budget_under(knobs, self.runtime(), None));
        let size =
            Footprint { config: &self.shape.clone().varied(knobs.quantization, None), runtime };
        let plan = size.plan(&work, self.config.lora.size(), None);
        let pass = size.pass(&work, self.config.lora.size(), [plan; 2]);
        let mut parts = self.fixed_parts(size, buffers);
        parts.extend([("kept", pass.kept), ("working", pass.working)]);
        if runtime.is_gpu() {
            // If this pass has to drop something, a shorter one keeps more and fills the budget.
            let fills_budget = runtime.memory_budget().is_some() && plan != MemoryPlan::default();
            let left = self.usable_bytes(None).saturating_sub(parts.values().sum());
            let gaps = size.gaps(work.tokens + work.prefix);
            parts.insert("slack", if fills_budget { left.max(gaps) } else { gaps });
        }
        Needs { parts, layers: Some(plan), host_bytes: pass.on_host }
    }

    /// Refuses a `sampler.memory_gb` that holds no episode.
    pub(crate) fn sampler_memory(
        &self,
        purpose: Purpose,
        free_gpu_bytes: Option<u64>,
    ) -> Result<SamplerMemory> {
        let knobs = self.knobs();
        let episode =
            Footprint { config: self.shape, runtime: self.runtime() }.cache(knobs.max_tokens);
        if (1..episode).contains(&(knobs.sampler_bytes as u64)) {
            let gib = episode as f64 / f64::from(1 << 30);
            let message =
                format!("one episode's cache takes {gib:.3} GiB, more than `sampler.memory_gb`");
            return Err(bad_input(message, "raise it, or lower `episode.max_tokens`"));
        }
        Ok(self.divide_for_sampling(knobs, purpose, free_gpu_bytes).0)
    }

    /// How many episodes of that length one rank's sampler holds at once.
    pub(crate) fn episodes_at_once(&self, purpose: Purpose, tokens: usize) -> usize {
        let cache_tokens = self.divide_for_sampling(self.knobs(), purpose, None).0.cache_tokens;
        (cache_tokens / tokens.max(1).next_multiple_of(PAGE_TOKENS))
            .clamp(1, self.config.sampler.max_episodes)
    }

    /// The use of the built-in sampler that `plan` shows: RL's, which has less room, if there is one.
    pub(crate) fn planned_sampling(&self) -> Purpose {
        if self.config.samples_on_servers(Purpose::Rl) { Purpose::Eval } else { Purpose::Rl }
    }

    fn sampling(&self, knobs: Knobs) -> Needs {
        let (_, parts) = self.divide_for_sampling(knobs, self.planned_sampling(), None);
        Needs { parts, layers: None, host_bytes: 0 }
    }

    fn divide_for_sampling(
        &self,
        knobs: Knobs,
        purpose: Purpose,
        free_gpu_bytes: Option<u64>,
    ) -> (SamplerMemory, BTreeMap<&'static str, u64>) {
        let config = &self.shape.clone().varied(knobs.quantization, None);
        let (size, slots) =
            (Footprint { config, runtime: self.runtime() }, self.config.sampler.max_episodes);
        // A trainer's optimiser stays on the device while the built-in sampler plays.
        let has_trainer = purpose == Purpose::Rl || self.config.trains_at_test_time();
        let buffers = if has_trainer { self.rl_buffers() + 1 } else { 2 };
        let (mut parts, episode) =
            (self.fixed_parts(size, buffers), knobs.max_tokens.next_multiple_of(PAGE_TOKENS));
        if has_trainer && size.runtime.is_gpu() {
            parts.insert("slack", size.sampling_gaps(slots));
        }
        let taken = parts.values().sum::<u64>() + size.sampling(slots, knobs.max_tokens, 0);
        let bytes = match knobs.sampler_bytes as u64 {
            0 => self.usable_bytes(free_gpu_bytes).saturating_sub(taken),
            given => given,
        };
        let for_copy = (bytes / 2).min(bytes.saturating_sub(size.cache(episode)));
        let has_copy = size.has_room_for_copy(for_copy);
        let pages = (bytes - u64::from(has_copy) * size.weights()) / size.cache(PAGE_TOKENS);
        let cache_tokens = (pages as usize * PAGE_TOKENS).clamp(episode, slots * episode);
        parts.insert("cache", size.cache(cache_tokens));
        parts.insert("working", size.sampling(slots, knobs.max_tokens, for_copy));
        (SamplerMemory { cache_tokens, has_copy }, parts)
    }

    /// What does not depend on the work, with so many fp32 buffers of the adapter's size.
    fn fixed_parts(&self, size: Footprint, buffers: u64) -> BTreeMap<&'static str, u64> {
        let process = if size.runtime.is_gpu() { PROCESS_ON_GPU } else { PROCESS_ON_CPU };
        let adapter = buffers * size.adapter(self.config.lora.size());
        [("process", process), ("weights", size.weights()), ("adapter", adapter)].into()
    }

    fn peak(
        &self,
        work: &'static str,
        shards: usize,
        knobs: Knobs,
        needs: &dyn Fn(&Hardware, Knobs) -> Needs,
    ) -> Peak {
        let length_key = if work == "sft" { "sft.max_tokens" } else { "episode.max_tokens" };
        let shape = &self.shape.clone().sharded(shards);
        let needs = |knobs| needs(&Hardware { shape, ..*self }, knobs);
        let bytes = |knobs: Knobs| needs(knobs).parts.values().sum::<u64>();
        let advice = (bytes(knobs) > self.device.memory_bytes)
            .then(|| self.advice(length_key, knobs, &bytes));
        let Needs { parts, layers, host_bytes } = needs(knobs);
        let (tokens, bytes) = (knobs.max_tokens, bytes(knobs));
        Peak { work, tokens, bytes, parts, layers, host_bytes, shards, advice }
    }

    /// The changes that make it fit, those that cost least first.
    fn advice(&self, length_key: &str, mut knobs: Knobs, bytes: &dyn Fn(Knobs) -> u64) -> String {
        let fits = |knobs: Knobs| bytes(knobs) <= self.device.memory_bytes;
        let mut changes = Vec::new();
        for change in 0..6 {
            let mut next = knobs;
            // Halves a number until the whole fits, or down to `least`.
            let mut lower = |number: fn(&mut Knobs) -> &mut usize, least: usize| {
                while !fits(next) && *number(&mut next) / 2 >= least {
                    *number(&mut next) /= 2;
                }
                *number(&mut next)
            };
            let setting = match change {
                0 => {
                    let size = Footprint { config: self.shape, runtime: self.runtime() };
                    let bytes = lower(
                        |knobs| &mut knobs.sampler_bytes,
                        size.cache(knobs.max_tokens) as usize,
                    );
                    let gib = (bytes.div_ceil(MIB as usize) as f64 / 10.24).ceil() / 100.0;
                    format!("sampler.memory_gb = {gib}")
                }
                1 => format!(
                    "trainer.micro_batch_tokens = {}",
                    lower(|knobs| &mut knobs.trainer.micro_batch_tokens, 512)
                ),
                2 => {
                    (next.trainer.recompute, next.left_to_plan.recompute) = (true, false);
                    "trainer.recompute = true".to_owned()
                }
                3 => {
                    next.trainer.offload = true;
                    "trainer.offload = true".to_owned()
                }
                4 if !self.shape.is_native() => continue,
                4 => {
                    next.quantization = Quantization::Nf4;
                    r#"model.quantization = "nf4""#.to_owned()
                }
                _ => format!("{length_key} = {}", lower(|knobs| &mut knobs.max_tokens, 256)),
            };
            if bytes(next) < bytes(knobs) {
                changes.push(format!("`{setting}`"));
                knobs = next;
            }
            if fits(knobs) {
                return format!("set {}", changes.join(" and "));
            }
        }
        "choose a smaller model or a larger device, or for training set `model.shard` with more \
         GPUs in `[devices]`"
            .to_owned()
    }
}
