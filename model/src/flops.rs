//! Counts a model's floating-point operations. A multiply-add counts as two.

use crate::adapter::LoraSettings;
use crate::config::ModelConfig;
use crate::memory_plan::MemoryPlan;
use crate::projections::DOWN;

/// The FLOPs of a model's passes. Each field but `layers` is for a forward pass through all layers.
#[derive(Clone, Copy, Debug)]
pub struct Flops {
    layers: f64,
    frozen_per_token: f64,
    /// The part of `frozen_per_token` that gradient checkpointing does not repeat.
    never_recomputed_per_token: f64,
    adapter_per_token: f64,
    head_per_target: f64,
    /// For one query and one key.
    attention_per_pair: f64,
}

impl Flops {
    pub fn new(config: &ModelConfig, lora: Option<LoraSettings>) -> Self {
        let layers = config.num_hidden_layers as f64;
        let frozen_weights = match &config.outline {
            Some(outline) => outline.active_parameters as f64,
            None => layers * config.linear_weights_per_layer() as f64,
        };
        // The native backward pass does not need the output of `down_proj`. Under transformers, a
        // checkpointed layer runs again as a whole.
        let never_recomputed_weights = if config.is_native() {
            layers * config.projection_groups()[DOWN].weights() as f64
        } else {
            0.0
        };
        let adapter_weights = lora.map_or(0, |lora| lora.parameters(config));
        let query_width = config.attention_layers() * config.num_attention_heads * config.head_dim;

        Self {
            layers,
            frozen_per_token: 2.0 * frozen_weights,
            never_recomputed_per_token: 2.0 * never_recomputed_weights,
            adapter_per_token: 2.0 * adapter_weights as f64,
            head_per_target: 2.0 * (config.hidden_size * config.vocab_size) as f64,
            // One multiply-add with the key, and one with the value.
            attention_per_pair: 4.0 * query_width as f64,
        }
    }

    /// A forward pass over `tokens` tokens, of which `targets` need logits. They follow `earlier`
    /// tokens whose keys and values are already computed.
    pub fn forward(&self, earlier: usize, tokens: usize, targets: usize) -> f64 {
        (self.frozen_per_token + self.adapter_per_token) * tokens as f64
            + self.head_per_target * targets as f64
            + self.attention(earlier, tokens)
    }

    /// A forward and a backward pass that recompute nothing. A frozen matrix costs twice its
    /// forward pass, as it needs no gradient of its own. The adapter and attention cost three times
    /// theirs.
    pub fn training(&self, earlier: usize, tokens: usize, targets: usize) -> f64 {
        2.0 * self.forward(earlier, tokens, targets)
            + self.adapter_per_token * tokens as f64
            + self.attention(earlier, tokens)
    }

    /// What the gradient checkpointing of `plan` adds to [`Flops::training`].
    pub fn recomputed(&self, plan: MemoryPlan, earlier: usize, tokens: usize) -> f64 {
        let per_token =
            self.frozen_per_token - self.never_recomputed_per_token + self.adapter_per_token;
        let matmuls = per_token * tokens as f64;
        let attention = self.attention(earlier, tokens);

        (matmuls * plan.without_products as f64 + attention * plan.without_attention as f64)
            / self.layers
    }

    fn attention(&self, earlier: usize, tokens: usize) -> f64 {
        let mean_keys_per_query = earlier as f64 + (tokens as f64 + 1.0) / 2.0;
        self.attention_per_pair * tokens as f64 * mean_keys_per_query
    }
}
