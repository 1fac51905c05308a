//! Predicts memory by counting the tensors that are alive at the peak of each kind of work.
//!
//! The counts mirror the code that they describe, mainly `native/block.rs`, `native/tape.rs` and
//! `head.rs`. All results are in bytes.

use arc_ops::{MOST_DECODING_ROWS, MOST_REPLAYED_TOKENS, Nf4, fp8_head_bytes};

use crate::adapter::LoraSettings;
use crate::config::{ModelConfig, Quantization};
use crate::memory_plan::{MemoryPlan, SavedTensors};
use crate::projections::ProjectionGroup;
use crate::runtime::Runtime;
use crate::transformers::outline::Outline;

/// The most prompt tokens in one step of the native sampler, so that a long prompt stalls no other
/// episode.
pub const PREFILL_TOKENS: usize = 512;
/// The most prompt tokens in one forward pass of the transformers sampler, in all rows together.
pub(crate) const BATCHED_PREFILL_TOKENS: usize = 2048;

const FP32_BYTES: i64 = 4;
/// What drawing a token needs for each logit, with the temporaries of truncation or of plain
/// operators.
const SAMPLING_BYTES_PER_LOGIT: i64 = 20;

/// The size of one micro-batch, usually the largest of a training step.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    /// The tokens of all rows, without a shared prefix.
    pub tokens: usize,
    /// The tokens whose log-probabilities are computed.
    pub targets: usize,
    /// The tokens of the longest sequence, with the prefix.
    pub longest: usize,
    /// The tokens of the shared prefix.
    pub prefix: usize,
    /// What every layer saves for the backward pass, unless the runtime has a memory budget.
    pub keep: SavedTensors,
}

/// The bytes of one forward and backward pass at its peak.
#[derive(Clone, Copy, Debug)]
pub struct PassMemory {
    /// Activations that stay on the device until the backward pass reaches their layer.
    pub kept: u64,
    /// Temporaries on top of `kept`, in the output layer or in one block, whichever needs more.
    pub working: u64,
    /// Activations that a GPU has offloaded to the host.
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

/// The bytes of one token in one layer.
struct BytesPerToken {
    /// The layer's input.
    input: i64,
    /// Attention's output.
    attention: i64,
    /// The outputs of the matmuls.
    matmuls: i64,
    /// The most that the layer's backward pass adds to the three above.
    temporaries: i64,
}

/// The activations of one run of tokens, either a prefix or the rows after it, in bytes.
struct RunMemory {
    /// Saved for the backward pass, on the device or on the host.
    saved: i64,
    /// The part of `saved` that is on the host.
    on_host: i64,
    /// The peak of one block's backward pass, on top of `saved`.
    block: i64,
}

impl Footprint<'_> {
    /// The frozen weights that one rank holds.
    pub fn weights(&self) -> u64 {
        let config = self.config;
        if let Some(outline) = &config.outline {
            let held = match config.shards {
                Some(ranks) => {
                    let own_shard = (outline.parameters - outline.head_parameters) / ranks as i64;
                    // Two blocks are gathered at once, each through a buffer of its own size.
                    let gathered = 4 * outline.block_parameters;
                    outline.head_parameters + own_shard + gathered
                }
                None => outline.parameters,
            };
            return (held * self.dtype_bytes()) as u64;
        }

        let other_weights = config.parameters() as i64 - self.linear_weights();
        (self.linear_bytes() + other_weights * self.dtype_bytes()) as u64
    }

    /// The number of weights in the linear layers of a native model's blocks.
    fn linear_weights(&self) -> i64 {
        self.config.num_hidden_layers * self.config.linear_weights_per_layer()
    }

    /// [`Footprint::linear_weights`] as they are stored, with the scales of quantised weights.
    fn linear_bytes(&self) -> i64 {
        let config = self.config;
        let linear_weights = self.linear_weights();
        match config.quantization {
            Quantization::None => linear_weights * self.dtype_bytes(),
            Quantization::Nf4 => {
                let scales = linear_weights / Nf4::BLOCK;
                linear_weights / 2 + scales * self.dtype_bytes()
            }
            Quantization::Fp8 => {
                let rows_per_layer: i64 = config.projections().map(|part| part.outputs).sum();
                let scales = config.num_hidden_layers * rows_per_layer;
                linear_weights + scales * FP32_BYTES
            }
        }
    }

    /// One fp32 buffer of the adapter's size.
    pub fn adapter(&self, lora: LoraSettings) -> u64 {
        (FP32_BYTES * lora.parameters(self.config)) as u64
    }

    /// [`PassMemory::kept`] if every layer saves `work.keep`, without the adapter's activations.
    pub fn kept(&self, work: &Workload) -> u64 {
        let plan = MemoryPlan::uniform(work.keep, self.config);
        let no_adapter = LoraSettings { rank: 0, alpha: 0 };
        self.pass(work, no_adapter, [plan; 2]).kept
    }

    /// [`PassMemory::working`] if every layer saves `work.keep`.
    pub fn working(&self, work: &Workload, lora: LoraSettings) -> u64 {
        let plan = MemoryPlan::uniform(work.keep, self.config);
        self.pass(work, lora, [plan; 2]).working
    }

    /// One forward and backward pass. `plans` are the prefix's plan, and then the rows' plan.
    pub fn pass(&self, work: &Workload, lora: LoraSettings, plans: [MemoryPlan; 2]) -> PassMemory {
        let [prefix_plan, rows_plan] = plans;
        let per_token = self.bytes_per_token(lora);
        let prefix = self.run_memory(work.prefix, prefix_plan, &per_token);
        let rows = self.run_memory(work.tokens, rows_plan, &per_token);

        // The prefix's keys and values, and their gradients in fp32.
        let prefix_numbers = (work.prefix * self.config.cached_per_token()) as i64;
        let prefix_keys_values = prefix_numbers * (self.dtype_bytes() + FP32_BYTES);
        let on_host = prefix.on_host + rows.on_host;
        let kept = prefix_keys_values + prefix.saved + rows.saved - on_host;

        let residual_stream = 2 * work.tokens.max(work.prefix) as i64 * per_token.input;
        let block = prefix.block.max(rows.block);
        let mut working = residual_stream + block.max(self.head(work.targets as i64));
        if !self.runtime.is_gpu() {
            // The heap keeps freed memory, and not every gap fits the next tensor.
            working += working / 2;
        }
        // The adapter in the model's dtype, with the zeros around its block-diagonal `B`s.
        working += lora.parameters(self.config) * self.dtype_bytes() * 3 / 2;

        PassMemory { kept: kept as u64, working: working as u64, on_host: on_host as u64 }
    }

    /// Fragmentation: what a GPU's allocator holds beyond its tensors, after passes of up to
    /// `tokens` tokens. The largest tensors, `gate_up` and a dequantised matrix, cannot use the
    /// gaps that smaller ones have left. The factor is fitted to what the allocator reserves on the
    /// null GPU.
    pub fn gaps(&self, tokens: usize) -> u64 {
        if !self.runtime.is_gpu() {
            return 0;
        }
        let gate_up = 2 * self.config.intermediate_size * tokens as i64 * self.dtype_bytes();
        (gate_up * 5 / 4 + self.dequantized_matrix()) as u64
    }

    /// A KV cache for `tokens` tokens.
    pub fn cache(&self, tokens: usize) -> u64 {
        let numbers = tokens * self.config.cached_per_token();
        if !self.runtime.has_fp8_cache() {
            return (numbers * self.runtime.bytes_per_number()) as u64;
        }
        let head_size = self.config.head_dim as usize;
        (numbers.div_ceil(head_size) * fp8_head_bytes(head_size)) as u64
    }

    /// The bytes that one step of the sampler on `rows` tokens moves for its matrices: those of the
    /// blocks, of the output layer and of the unmerged adapter. The KV cache is not included, and
    /// nor are activations, which mostly stay in a GPU's L2 cache from one kernel to the next.
    pub fn sampling_traffic(&self, rows: usize, lora: LoraSettings) -> u64 {
        let config = self.config;
        if let Some(outline) = &config.outline {
            let numbers = self.outline_weights_read(outline, rows) + lora.parameters(config);
            return (numbers * self.dtype_bytes()) as u64;
        }

        let blocks = self.linear_bytes() + self.linear_weights() * self.expansion_traffic(rows);
        let head = config.vocab_size * config.hidden_size;
        (blocks + (head + self.low_rank_numbers(lora)) * self.dtype_bytes()) as u64
    }

    /// How many weights of the transformers back end a step of `rows` tokens reads. In a mixture of
    /// experts, each token is taken to choose its share of the blocks' weights at random.
    fn outline_weights_read(&self, outline: &Outline, rows: usize) -> i64 {
        let tables = if self.config.tie_word_embeddings { 1 } else { 2 };
        let in_blocks = (outline.parameters - tables * outline.head_parameters) as f64;
        let active_share = (outline.active_parameters as f64 / in_blocks).min(1.0);
        let read_share = 1.0 - (1.0 - active_share).powf(rows as f64);
        (in_blocks * read_share) as i64 + outline.head_parameters
    }

    /// The bytes that are written and read again for each quantised weight, if a product on `rows`
    /// tokens first expands its matrix to the model's dtype.
    fn expansion_traffic(&self, rows: usize) -> i64 {
        let one_copy = 2 * self.dtype_bytes();
        match self.config.quantization {
            Quantization::None => 0,
            Quantization::Fp8 if self.runs_triton_kernels() => 0,
            Quantization::Fp8 => one_copy,
            Quantization::Nf4 if self.fuses_nf4_products(rows) => 0,
            Quantization::Nf4 if self.runs_triton_kernels() => one_copy,
            // Plain operators also make an int32 index for every two weights, and unscaled levels.
            Quantization::Nf4 => size_of::<i32>() as i64 + 2 * one_copy,
        }
    }

    /// Whether products on `rows` tokens read NF4 weights as they are stored.
    fn fuses_nf4_products(&self, rows: usize) -> bool {
        let groups = self.config.projection_groups();
        self.config.quantization == Quantization::Nf4
            && self.runs_triton_kernels()
            && rows as i64 <= MOST_DECODING_ROWS
            && groups.iter().all(|group| group.inputs % Nf4::BLOCK == 0)
    }

    /// The numbers in the native back end's form of an adapter, with the zeros around its
    /// block-diagonal `B`s.
    fn low_rank_numbers(&self, lora: LoraSettings) -> i64 {
        let config = self.config;
        let per_rank = config.projection_groups().map(|group| {
            let adapted = group.parts.iter().filter(|part| config.is_target(part.name)).count();
            adapted as i64 * (group.inputs + group.outputs())
        });
        config.num_hidden_layers * i64::from(lora.rank) * per_rank.iter().sum::<i64>()
    }

    /// What a step of the sampler needs beside the weights and the KV cache. This includes a copy
    /// of the weights, if [`Footprint::has_room_for_copy`] in `spare_bytes`.
    pub fn sampling(&self, slots: usize, max_tokens: usize, spare_bytes: u64) -> u64 {
        let config = self.config;
        let logits = slots as i64 * config.vocab_size * SAMPLING_BYTES_PER_LOGIT;

        if let Some(outline) = &config.outline {
            // One chunk of prefill, with its attention mask.
            let mask_row = FP32_BYTES * max_tokens as i64;
            let per_token = outline.saved_per_token * self.dtype_bytes() + mask_row;
            return (BATCHED_PREFILL_TOKENS as i64 * per_token + logits) as u64;
        }

        // A GPU's CUDA graphs keep a second set of activations.
        let activation_sets = if self.runtime.is_gpu() { 2 } else { 1 };
        let tokens = activation_sets * (PREFILL_TOKENS + slots) as i64;
        let mlp_numbers = tokens * 4 * config.intermediate_size;
        let attention_numbers = self.sampling_attention_numbers(tokens, max_tokens as i64);
        let layer = (mlp_numbers + attention_numbers) * self.dtype_bytes();

        // With the fused NF4 product, only a step that is too large for a graph expands a matrix.
        let expanded_matrices =
            if self.fuses_nf4_products(MOST_REPLAYED_TOKENS) { 1 } else { activation_sets };
        let weights_copy = if self.has_room_for_copy(spare_bytes) { self.weights() } else { 0 };
        (layer + logits + expanded_matrices * self.dequantized_matrix()) as u64 + weights_copy
    }

    /// [`Footprint::gaps`] for a sampler that takes turns with a trainer on one GPU.
    pub fn sampling_gaps(&self, slots: usize) -> u64 {
        self.gaps(PREFILL_TOKENS + slots)
    }

    /// Whether the sampler may make a copy of the weights in `spare_bytes`. On a GPU it never does,
    /// as the KV cache is the better use of that memory.
    pub fn has_room_for_copy(&self, spare_bytes: u64) -> bool {
        let copy_helps = !self.runtime.is_gpu()
            && self.config.quantization == Quantization::None
            && self.config.is_native();
        copy_helps && self.weights() <= spare_bytes
    }

    fn run_memory(&self, tokens: usize, plan: MemoryPlan, per_token: &BytesPerToken) -> RunMemory {
        let tokens = tokens as i64;
        let layers = self.config.num_hidden_layers;
        let without_matmuls = plan.without_products as i64;
        let without_attention = plan.without_attention as i64;
        let offloaded = plan.on_host as i64;

        // For one token, the inputs and attention outputs that the first `count` layers save.
        let saved_by_first = |count: i64| {
            count * per_token.input + (count - without_attention).max(0) * per_token.attention
        };
        let saved = saved_by_first(layers) + (layers - without_matmuls) * per_token.matmuls;
        // On a CPU, offloading saves nothing.
        let on_host = if self.runtime.is_gpu() { saved_by_first(offloaded) } else { 0 };

        // If the last layer recomputes, it does so while all other layers' tensors are still saved.
        let mut recomputed = 0;
        if without_matmuls == layers {
            recomputed += per_token.matmuls;
        }
        if without_attention == layers {
            recomputed += per_token.attention;
        }
        // The last two layers are on the device together, even if they were offloaded.
        let fetched_layers = (offloaded + 2 - layers).clamp(0, offloaded);
        let fetched = fetched_layers * (per_token.input + per_token.attention);
        let block = per_token.temporaries + recomputed + fetched;

        RunMemory {
            saved: tokens * saved,
            on_host: tokens * on_host,
            block: tokens * block + self.dequantized_matrix(),
        }
    }

    fn bytes_per_token(&self, lora: LoraSettings) -> BytesPerToken {
        let dtype_bytes = self.dtype_bytes();
        let hidden = self.config.hidden_size;
        let input = hidden * dtype_bytes;

        if let Some(outline) = &self.config.outline {
            let matmuls = outline.saved_per_token * dtype_bytes;
            return BytesPerToken { input, attention: 0, matmuls, temporaries: matmuls / 3 };
        }

        let inner = self.config.intermediate_size;
        let [heads, kv_heads, head_dim] = self.config.heads();
        let queries = heads * head_dim;
        let qkv = (heads + 2 * kv_heads) * head_dim;
        let lora_activations = self.config.projections().count() as i64 * i64::from(lora.rank);

        // Attention's backward pass holds its inputs and their gradients, both again padded, and an
        // fp32 sum for the queries. By then `gate_up` has been freed.
        let attention_numbers = 4 * qkv + 2 * queries + hidden - 2 * inner;
        let attention_temporaries = attention_numbers * dtype_bytes + FP32_BYTES * queries;

        BytesPerToken {
            input,
            attention: queries * dtype_bytes + FP32_BYTES * heads,
            matmuls: (qkv + hidden + 2 * inner + lora_activations) * dtype_bytes,
            temporaries: self.mlp_temporaries_per_token().max(attention_temporaries),
        }
    }

    /// The temporaries of the MLP's backward pass.
    fn mlp_temporaries_per_token(&self) -> i64 {
        let inner = self.config.intermediate_size;

        // Beside the gate's gradient, plain operators hold two temporaries, and a CPU's kernels
        // hold a second `gate_up`. Triton's kernels work in place.
        let is_in_place = self.runtime.is_gpu() && self.runtime.ops().is_fused();
        let inner_tensors = if is_in_place { 1 } else { 3 };
        // FP8 rounds a copy of `gate_up`.
        let rounded_copy = match self.config.quantization {
            Quantization::Fp8 if is_in_place => 2 * inner,
            Quantization::Fp8 => 2 * inner * 9,
            Quantization::None | Quantization::Nf4 => 0,
        };

        (inner_tensors * inner + self.config.hidden_size) * self.dtype_bytes() + rounded_copy
    }

    /// The temporaries of one layer's attention in a sampler's step, as numbers of the model's
    /// dtype.
    fn sampling_attention_numbers(&self, tokens: i64, max_tokens: i64) -> i64 {
        let config = self.config;
        if self.runtime.uses_triton() {
            // Partial results in fp32.
            return tokens * 8 * config.num_attention_heads * config.head_dim;
        }

        // Plain attention holds a mask, and a gathered copy of one layer's keys and values.
        let heads_per_kv_head = config.num_attention_heads / config.num_key_value_heads;
        let mask = tokens * (heads_per_kv_head + 1) * max_tokens;
        let gathered = config.cached_per_token() as i64 / config.num_hidden_layers * max_tokens;
        // An FP8 cache's bytes are gathered first, and then expanded.
        let gathered_codes = if self.runtime.has_fp8_cache() { gathered / 2 } else { 0 };
        mask + gathered + gathered_codes
    }

    /// The output layer's peak: one chunk of logits, and the targets' states with their gradients.
    fn head(&self, targets: i64) -> i64 {
        let ModelConfig { hidden_size, vocab_size, .. } = *self.config;
        let softmax_temporaries = if self.runtime.ops().is_fused() { 0 } else { 2 * FP32_BYTES };
        let logits = self.runtime.logit_chunk_rows(vocab_size).min(targets) * vocab_size;
        let states = 4 * targets * hidden_size * self.dtype_bytes();

        logits * (self.dtype_bytes() + softmax_temporaries) + states
    }

    /// The temporary copy of the largest quantised matrix, while it is expanded or transposed.
    fn dequantized_matrix(&self) -> i64 {
        let bytes_per_weight = match self.config.quantization {
            Quantization::None => 0,
            Quantization::Fp8 if self.runs_triton_kernels() => 1,
            Quantization::Nf4 | Quantization::Fp8 => self.dtype_bytes(),
        };
        let groups = self.config.projection_groups();
        let largest = groups.iter().map(ProjectionGroup::weights).max().unwrap_or(0);
        bytes_per_weight * largest
    }

    /// Whether the Triton kernels are chosen, and none has been replaced by its plain twin.
    fn runs_triton_kernels(&self) -> bool {
        self.runtime.uses_triton() && self.runtime.ops().is_fused()
    }

    fn dtype_bytes(&self) -> i64 {
        self.runtime.bytes_per_number() as i64
    }
}
