//! The arithmetic that a model needs, at two operations for each product of two numbers.

use crate::adapter::LoraSettings;
use crate::config::ModelConfig;
use crate::memory_plan::MemoryPlan;

#[derive(Clone, Copy, Debug)]
pub struct Flops {
    layers: f64,
    /// For one token of a forward pass, in all layers.
    frozen: f64,
    last_products: f64,
    adapter: f64,
    head: f64,
    /// For one query and one key.
    pair: f64,
}

impl Flops {
    pub fn new(config: &ModelConfig, lora: Option<LoraSettings>) -> Self {
        let (layers, sizes) = (config.num_hidden_layers as f64, config.product_sizes());
        // Under transformers, a checkpointed layer runs again as a whole.
        let (frozen, last_products) = match &config.outline {
            Some(outline) => (outline.active_parameters as f64, 0.0),
            None => (layers * sizes.iter().sum::<i64>() as f64, layers * sizes[3] as f64),
        };
        let attended = config.attention_layers() * config.num_attention_heads * config.head_dim;
        Self {
            layers,
            frozen: 2.0 * frozen,
            last_products: 2.0 * last_products,
            adapter: 2.0 * lora.map_or(0, |lora| lora.parameters(config)) as f64,
            head: 2.0 * (config.hidden_size * config.vocab_size) as f64,
            pair: 4.0 * attended as f64,
        }
    }

    /// A forward pass over `tokens` that follow `earlier` ones, with logits at `targets` of them.
    pub fn forward(&self, earlier: usize, tokens: usize, targets: usize) -> f64 {
        (self.frozen + self.adapter) * tokens as f64
            + self.head * targets as f64
            + self.attention(earlier, tokens)
    }

    /// The least that forward and backward need. A frozen matrix is used twice, and the adapter
    /// and attention three times.
    pub fn training(&self, earlier: usize, tokens: usize, targets: usize) -> f64 {
        2.0 * self.forward(earlier, tokens, targets)
            + self.adapter * tokens as f64
            + self.attention(earlier, tokens)
    }

    /// What a plan adds to that.
    pub fn recomputed(&self, plan: MemoryPlan, earlier: usize, tokens: usize) -> f64 {
        let products = (self.frozen - self.last_products + self.adapter) * tokens as f64;
        let attention = self.attention(earlier, tokens);
        (products * plan.without_products as f64 + attention * plan.without_attention as f64)
            / self.layers
    }

    fn attention(&self, earlier: usize, tokens: usize) -> f64 {
        self.pair * tokens as f64 * (earlier as f64 + (tokens as f64 + 1.0) / 2.0)
    }
}
