//! Predicts memory by counting the tensors that are alive at the peak of each kind of work.

use crate::adapter::LoraSettings;
use crate::attention::MOST_KEYS_UNFUSED;
use crate::backprop::Keep;
use crate::config::ModelConfig;
use crate::engine::CONTEXT_PER_STEP;
use crate::linear::Quantization;
use crate::nf4;
use crate::runtime::Runtime;

/// The largest pass of a step.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    /// Its tokens, without a shared prefix.
    pub tokens: usize,
    /// Those of them that are targets.
    pub targets: usize,
    /// The tokens of its longest sequence, with the prefix.
    pub longest: usize,
    /// The tokens of a shared prefix.
    pub prefix: usize,
    /// What its forward pass keeps.
    pub keep: Keep,
}

/// The bytes that a model needs on its device.
#[derive(Clone, Copy)]
pub struct Footprint<'a> {
    /// The model.
    pub config: &'a ModelConfig,
    /// Its number type and device.
    pub runtime: Runtime,
}

impl Footprint<'_> {
    /// The frozen weights.
    pub fn weights(&self) -> u64 {
        let linear = self.config.num_hidden_layers * self.linear_per_layer();
        let held = match self.config.quantization {
            Quantization::None => linear * self.number(),
            Quantization::Nf4 => linear / 2 + linear / nf4::BLOCK * self.number(),
        };
        (held + (self.config.parameters() as i64 - linear) * self.number()) as u64
    }

    /// One fp32 buffer of the adapter's size.
    pub fn adapter(&self, lora: LoraSettings) -> u64 {
        4 * lora.parameters(self.config) as u64
    }

    /// What stays until the backward pass has passed each layer.
    pub fn kept(&self, work: &Workload) -> u64 {
        let ModelConfig { hidden_size, num_hidden_layers, .. } = self.config;
        let per_token = match work.keep {
            Keep::InputOnHost if self.runtime.is_gpu() => 0,
            Keep::Input | Keep::InputOnHost => hidden_size * self.number(),
            Keep::Activations => self.activations(work),
        };
        let tape = num_hidden_layers * per_token * (work.tokens + work.prefix) as i64;
        // A prefix's keys and values, and their gradients in fp32.
        let shared = (work.prefix * self.config.cached_per_token()) as i64 * (self.number() + 4);
        (tape + shared) as u64
    }

    /// What comes on top of that, in the output layer or in one block, whichever needs more.
    pub fn working(&self, work: &Workload, lora: LoraSettings) -> u64 {
        let ModelConfig { hidden_size, intermediate_size, vocab_size, .. } = self.config;
        let (tokens, targets) = (work.tokens.max(work.prefix) as i64, work.targets as i64);
        let stream = 2 * tokens * hidden_size * self.number();
        let per_logit = self.number() + if self.has_kernels() { 0 } else { 8 };
        let logits = self.runtime.logits_at_once().min(targets * vocab_size) * per_logit;
        let head = logits + targets * hidden_size * (4 * self.number() + 4);
        // Going back, the gate's gradient is made while all the activations are still there.
        let own = if work.keep == Keep::Activations { 0 } else { self.activations(work) };
        let gradients = if self.has_kernels() { 2 } else { 3 } * intermediate_size * self.number();
        let block = tokens * (own + gradients) + self.expanded();
        let mut passing = stream + head.max(block);
        if !self.runtime.is_gpu() {
            // The heap keeps what is freed, and not every gap fits what comes next.
            passing += passing / 2;
        }
        // The adapter in the model's number type, with zeros between the parts of a product.
        (passing + lora.parameters(self.config) * self.number() * 3 / 2) as u64
    }

    /// The sampler's cache of so many tokens.
    pub fn cache(&self, tokens: usize) -> u64 {
        (tokens * self.config.cached_per_token()) as u64 * self.number() as u64
    }

    /// What comes on top of that in a step of the sampler.
    pub fn sampling(&self, slots: usize, max_tokens: usize, spare_bytes: u64) -> u64 {
        let config = self.config;
        let shared_heads = config.num_attention_heads / config.num_key_value_heads;
        let per_token = 4 * config.intermediate_size + (shared_heads + 1) * max_tokens as i64;
        let reading = CONTEXT_PER_STEP as i64 * per_token * self.number();
        let copy = if self.has_room_for_copy(spare_bytes) { self.weights() } else { 0 };
        (reading + slots as i64 * config.vocab_size * 20 + self.expanded()) as u64 + copy
    }

    /// Whether the sampler may make a copy of the weights.
    pub(crate) fn has_room_for_copy(&self, spare_bytes: u64) -> bool {
        self.config.quantization == Quantization::None && self.weights() <= spare_bytes
    }

    /// What one block's forward pass leaves for each token.
    fn activations(&self, work: &Workload) -> i64 {
        let config = self.config;
        let queries = config.num_attention_heads * config.head_dim;
        let keys = config.num_key_value_heads * config.head_dim;
        let unnormed = if config.has_head_norms() { queries + keys } else { 0 };
        let attention = if self.has_kernels() {
            0
        } else if !self.runtime.is_gpu() && work.longest as i64 <= MOST_KEYS_UNFUSED {
            2 * queries + config.num_attention_heads * (work.longest as i64 / 2 + 64)
        } else {
            // libtorch's kernel keeps padded queries, keys and values for every head, and its result.
            4 * queries * work.longest as i64 / (work.longest - work.prefix).max(1) as i64
        };
        let products = 4 * config.hidden_size + 3 * config.intermediate_size + 2 * (queries + keys);
        (products + unnormed + attention) * self.number()
    }

    /// The largest quantised matrix, while it is used.
    fn expanded(&self) -> i64 {
        let ModelConfig { hidden_size, intermediate_size, quantization, .. } = self.config;
        i64::from(*quantization != Quantization::None)
            * 2
            * intermediate_size
            * hidden_size
            * self.number()
    }

    fn has_kernels(&self) -> bool {
        self.runtime.kernels_for(self.config.head_dim).is_some()
    }

    fn linear_per_layer(&self) -> i64 {
        let groups = self.config.projections().into_iter();
        groups.map(|(inputs, parts)| inputs * parts.iter().map(|(_, n)| n).sum::<i64>()).sum()
    }

    fn number(&self) -> i64 {
        self.runtime.bytes_per_number() as i64
    }
}
