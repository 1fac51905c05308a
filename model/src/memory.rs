//! Predicts memory by counting the tensors that are alive at the peak of each kind of work.

use arc_ops::Nf4;

use crate::adapter::LoraSettings;
use crate::config::{ModelConfig, Quantization};
use crate::memory_plan::{MemoryPlan, SavedTensors};
use crate::runtime::Runtime;

/// The most prompt tokens in a step of the sampler, so that a long prompt stalls no other episode.
pub(crate) const PREFILL_TOKENS: usize = 512;
/// The same for the transformers back end, in all rows together.
pub(crate) const BATCHED_PREFILL_TOKENS: usize = 2048;

/// The largest pass of a step.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    /// Its tokens, without a shared prefix.
    pub tokens: usize,
    pub targets: usize,
    /// The tokens of its longest sequence, with the prefix.
    pub longest: usize,
    pub prefix: usize,
    /// What its forward pass keeps, unless the runtime has a memory budget.
    pub keep: SavedTensors,
}

/// The bytes of one pass at its peak.
#[derive(Clone, Copy, Debug)]
pub struct PassMemory {
    /// What stays on the device until the backward pass has passed each layer.
    pub kept: u64,
    /// What comes on top of that, in the output layer or in one block, whichever needs more.
    pub working: u64,
    /// What a GPU has offloaded.
    pub on_host: u64,
}

impl PassMemory {
    pub(crate) fn on_device(&self) -> u64 {
        self.kept + self.working
    }
}

/// The bytes that a model needs on its device.
#[derive(Clone, Copy)]
pub struct Footprint<'a> {
    pub config: &'a ModelConfig,
    pub runtime: Runtime,
}

impl Footprint<'_> {
    pub fn weights(&self) -> u64 {
        if let Some(outline) = &self.config.outline {
            let share = |ranks: usize| {
                // Two blocks are gathered at once, each through a buffer of its size.
                let shared = outline.parameters - outline.head_parameters;
                outline.head_parameters + shared / ranks as i64 + 4 * outline.block_parameters
            };
            return (self.config.shards.map_or(outline.parameters, share) * self.number()) as u64;
        }
        let linear =
            self.config.num_hidden_layers * self.config.product_sizes().iter().sum::<i64>();
        let held = match self.config.quantization {
            Quantization::None => linear * self.number(),
            Quantization::Nf4 => linear / 2 + linear / Nf4::BLOCK * self.number(),
            Quantization::Fp8 => linear + 4 * self.config.num_hidden_layers * self.output_rows(),
        };
        (held + (self.config.parameters() as i64 - linear) * self.number()) as u64
    }

    /// One fp32 buffer of the adapter's size.
    pub fn adapter(&self, lora: LoraSettings) -> u64 {
        4 * lora.parameters(self.config) as u64
    }

    /// [`PassMemory::kept`] where every layer keeps `work.keep`, without the adapter's share.
    pub fn kept(&self, work: &Workload) -> u64 {
        let plans = [MemoryPlan::uniform(work.keep, self.config); 2];
        self.pass(work, LoraSettings { rank: 0, alpha: 0 }, plans).kept
    }

    /// [`PassMemory::working`] where every layer keeps `work.keep`.
    pub fn working(&self, work: &Workload, lora: LoraSettings) -> u64 {
        self.pass(work, lora, [MemoryPlan::uniform(work.keep, self.config); 2]).working
    }

    /// A pass under one plan for its prefix, and one for its own tokens.
    pub fn pass(&self, work: &Workload, lora: LoraSettings, plans: [MemoryPlan; 2]) -> PassMemory {
        let sizes = self.per_token(lora);
        // A prefix's keys and values, and their gradients in fp32.
        let mut kept = (work.prefix * self.config.cached_per_token()) as i64 * (self.number() + 4);
        let (mut on_host, mut block) = (0, 0);
        for (plan, tokens) in plans.into_iter().zip([work.prefix as i64, work.tokens as i64]) {
            let [products, attention, host] =
                [plan.without_products, plan.without_attention, plan.on_host].map(|n| n as i64);
            let layers = self.config.num_hidden_layers;
            let first =
                |count: i64| count * sizes.input + (count - attention).max(0) * sizes.attention;
            kept += tokens * (first(layers) + (layers - products) * sizes.products);
            // On a CPU, offloading saves nothing.
            on_host += tokens * first(host) * i64::from(self.runtime.is_gpu());
            // If the last layer recomputes, it does so while all else is still kept.
            let recomputed = i64::from(products == layers) * sizes.products
                + i64::from(attention == layers) * sizes.attention;
            // The last two layers are on the device together, even if they were offloaded.
            let copied = (host + 2 - layers).clamp(0, host) * (sizes.input + sizes.attention);
            block = block.max(tokens * (sizes.temporaries + recomputed + copied) + self.expanded());
        }
        let stream = 2 * work.tokens.max(work.prefix) as i64 * sizes.input;
        let mut working = stream + block.max(self.head(work.targets as i64));
        if !self.runtime.is_gpu() {
            // The heap keeps what is freed, and not every gap fits what comes next.
            working += working / 2;
        }
        // The adapter in the model's number type, with zeros between the parts of a product.
        working += lora.parameters(self.config) * self.number() * 3 / 2;
        let [kept, working, on_host] = [kept - on_host, working, on_host].map(|bytes| bytes as u64);
        PassMemory { kept, working, on_host }
    }

    /// What a GPU's allocator holds beyond its tensors, after passes of up to so many tokens. The
    /// largest tensors, `gate_up` and an expanded matrix, cannot use the gaps that smaller ones have
    /// left. The factor is fitted to what the allocator reserves on the null GPU.
    pub fn gaps(&self, tokens: usize) -> u64 {
        let gate_up = 2 * self.config.intermediate_size * tokens as i64 * self.number();
        if self.runtime.is_gpu() { (gate_up * 5 / 4 + self.expanded()) as u64 } else { 0 }
    }

    pub fn cache(&self, tokens: usize) -> u64 {
        (tokens * self.config.cached_per_token()) as u64 * self.number() as u64
    }

    /// What comes on top of that in a step of the sampler.
    pub fn sampling(&self, slots: usize, max_tokens: usize, spare_bytes: u64) -> u64 {
        let config = self.config;
        if let Some(outline) = &config.outline {
            // A chunk of prefill, with its mask.
            let each = outline.saved_per_token * self.number() + 4 * max_tokens as i64;
            return (BATCHED_PREFILL_TOKENS as i64 * each + slots as i64 * config.vocab_size * 20)
                as u64;
        }
        let shared_heads = config.num_attention_heads / config.num_key_value_heads;
        // Triton's attention holds fp32 parts of its result, and the plain one a mask and a
        // gathered copy of one layer's keys and values.
        let (attention, gathered) = match self.runtime.uses_triton() {
            true => (8 * config.num_attention_heads * config.head_dim, 0),
            false => {
                let each = config.cached_per_token() as i64 / config.num_hidden_layers;
                ((shared_heads + 1) * max_tokens as i64, each * max_tokens as i64)
            }
        };
        // A GPU's graphs keep a second set of activations.
        let sets = if self.runtime.is_gpu() { 2 } else { 1 };
        let tokens = sets * (PREFILL_TOKENS + slots) as i64;
        let layer =
            (tokens * (4 * config.intermediate_size + attention) + gathered) * self.number();
        let copy = if self.has_room_for_copy(spare_bytes) { self.weights() } else { 0 };
        let logits = slots as i64 * config.vocab_size * 20;
        (layer + logits + sets * self.expanded()) as u64 + copy
    }

    /// The gaps in a sampler's memory, if it takes turns with a trainer on one GPU.
    pub fn sampling_gaps(&self, slots: usize) -> u64 {
        self.gaps(PREFILL_TOKENS + slots)
    }

    /// Whether the sampler may make a copy of the weights. On a GPU the cache is the better use.
    pub fn has_room_for_copy(&self, spare_bytes: u64) -> bool {
        let is_of_use = !self.runtime.is_gpu() && self.config.quantization == Quantization::None;
        is_of_use && self.config.is_native() && self.weights() <= spare_bytes
    }

    fn per_token(&self, lora: LoraSettings) -> PerToken {
        let ModelConfig { hidden_size: hidden, intermediate_size: inner, .. } = *self.config;
        if let Some(outline) = &self.config.outline {
            let (input, products) =
                (hidden * self.number(), outline.saved_per_token * self.number());
            return PerToken { input, attention: 0, products, temporaries: products / 3 };
        }
        let [heads, groups, size] = self.config.heads();
        let (queries, qkv) = (heads * size, (heads + 2 * groups) * size);
        let projections: usize =
            self.config.projections().iter().map(|(_, parts)| parts.len()).sum();
        // Beside the gate's gradient, plain operators hold two temporaries, and a CPU's kernels a
        // second `gate_up`. Triton's work in place. FP8 rounds a copy of `gate_up`.
        let in_place = self.runtime.is_gpu() && self.runtime.ops().is_fused();
        let rounded = match self.config.quantization {
            Quantization::Fp8 if in_place => 2 * inner,
            Quantization::Fp8 => 2 * inner * 9,
            _ => 0,
        };
        let mlp = (if in_place { 1 } else { 3 } * inner + hidden) * self.number() + rounded;
        // Attention's inputs and their gradients, again padded, and an fp32 sum for the queries. By
        // then `gate_up` has been freed.
        let attention = (4 * qkv + 2 * queries + hidden - 2 * inner) * self.number() + 4 * queries;
        PerToken {
            input: hidden * self.number(),
            attention: queries * self.number() + 4 * heads,
            products: (qkv + hidden + 2 * inner + projections as i64 * i64::from(lora.rank))
                * self.number(),
            temporaries: mlp.max(attention),
        }
    }

    /// One chunk of logits, and the targets' states with their gradients.
    fn head(&self, targets: i64) -> i64 {
        let ModelConfig { hidden_size, vocab_size, .. } = *self.config;
        let per_logit = self.number() + if self.runtime.ops().is_fused() { 0 } else { 8 };
        let logits = self.runtime.logit_rows_at_once(vocab_size).min(targets) * vocab_size;
        logits * per_logit + 4 * targets * hidden_size * self.number()
    }

    /// The largest quantised matrix, while it is expanded or transposed.
    fn expanded(&self) -> i64 {
        let per_weight = match self.config.quantization {
            Quantization::None => 0,
            Quantization::Fp8 if self.runtime.uses_triton() && self.runtime.ops().is_fused() => 1,
            Quantization::Nf4 | Quantization::Fp8 => self.number(),
        };
        per_weight * self.config.product_sizes().into_iter().max().unwrap_or(0)
    }

    fn output_rows(&self) -> i64 {
        self.config.projections().iter().flat_map(|(_, parts)| parts).map(|(_, rows)| rows).sum()
    }

    fn number(&self) -> i64 {
        self.runtime.bytes_per_number() as i64
    }
}

/// The bytes of one token in one layer.
struct PerToken {
    input: i64,
    attention: i64,
    products: i64,
    /// What its backward pass adds to those at most.
    temporaries: i64,
}
