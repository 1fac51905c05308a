//! Computes the scheduler's steps on the device. The host waits for the device only once in a step,
//! when it reads the drawn tokens.

use anyhow::Result;
use arc_ops::kernels::PAGE_TOKENS;
use arc_ops::{Angles, CacheShape, KvCache, MOST_REPLAYED_TOKENS, Span};
use tch::Tensor;

use super::graphs::{Graphs, StepInputs, padded_batch_size};
use super::pages::PADDING_PAGE;
use super::scheduler::Step;
use super::stats::EngineStats;
use super::weights::SamplerWeights;
use crate::native::block::Hidden;
use crate::native::layers::NativeModel;
use crate::native::rope::{self, Rotation};
use crate::runtime::Capture;

pub(super) struct Runner {
    cache: Box<dyn KvCache>,
    /// The graphs hold the addresses of the cache and of the weights, so new weights need new
    /// graphs.
    graphs: Option<Graphs>,
}

impl Runner {
    /// Allocates a KV cache with `pages` pages for the scheduler, and one more for padding.
    pub(super) fn new(model: &NativeModel, pages: usize) -> Result<Self> {
        let shape = CacheShape {
            layers: model.config.num_hidden_layers,
            heads: model.config.heads(),
            pages: pages + 1,
            options: model.runtime.options(),
            fp8: model.runtime.has_fp8_cache(),
        };
        Ok(Self { cache: model.runtime.ops().kv_cache(shape)?, graphs: None })
    }

    /// Drops the CUDA graphs. With `capture`, new graphs are captured as they are needed.
    pub(super) fn reset_graphs(&mut self, capture: Option<Capture>) {
        self.graphs = capture.filter(|_| self.cache.has_fixed_buffers()).map(Graphs::new);
    }

    /// Runs the step's tokens, and writes their keys and values into the cache. Returns the final
    /// states at the step's `draw_indices`, `[N, hidden]`. An error always comes from a CUDA graph.
    pub(super) fn forward(
        &mut self,
        weights: &SamplerWeights,
        step: &Step,
        stats: &mut EngineStats,
    ) -> Result<Tensor> {
        let model = &weights.model;
        let cache = &mut *self.cache;

        let mut ids = step.ids.clone();
        let mut spans = step.spans.clone();
        if self.graphs.is_some() && ids.len() <= MOST_REPLAYED_TOKENS {
            pad_to_graph_size(&mut ids, &mut spans);
        }

        let positions = spans.iter().flat_map(Span::positions);
        let rotation = rope::rotation(&model.config, model.runtime, positions);
        let inputs = StepInputs { embeddings: model.embeddings(ids), rotation };
        let draw_indices = model.runtime.indices(step.draw_indices.iter().copied());
        for copy in &step.copies {
            cache.copy_page(copy.from, copy.to);
        }

        let is_replayable = cache.begin_step(&spans);
        if is_replayable && let Some(graphs) = &mut self.graphs {
            let output = graphs.run(inputs, |inputs| {
                let hidden = run_layers(weights, cache, inputs);
                hidden.add_and_norm(model.runtime.ops(), model.final_norm()).normed
            })?;
            stats.replayed_steps += usize::from(output.was_replayed);
            return Ok(output.states.index_select(0, &draw_indices));
        }

        let hidden = run_layers(weights, cache, &inputs);
        if step.draw_indices.is_empty() {
            // The step only prefills and draws nothing, so any empty tensor will do.
            return Ok(draw_indices);
        }
        Ok(model.final_states(hidden, &draw_indices).normed)
    }
}

/// Adds dummy tokens until the step has one of the sizes that graphs are captured for.
fn pad_to_graph_size(ids: &mut Vec<u32>, spans: &mut Vec<Span>) {
    let padding = padded_batch_size(ids.len()) - ids.len();
    debug_assert!(padding <= PAGE_TOKENS);
    if padding > 0 {
        ids.resize(ids.len() + padding, 0);
        spans.push(Span { pages: vec![PADDING_PAGE], before: 0, tokens: padding });
    }
}

fn run_layers(weights: &SamplerWeights, cache: &mut dyn KvCache, inputs: &StepInputs) -> Hidden {
    let model = &weights.model;
    let Rotation { cos, sin } = &inputs.rotation;
    let angles = Angles::new(cos.shallow_clone(), sin.shallow_clone(), model.runtime.kind);

    let mut hidden = Hidden::new(inputs.embeddings.shallow_clone());
    for layer in 0..model.layers.len() {
        let block = model.block(layer, &weights.lora, &angles);
        hidden = block.infer(hidden, |queries, own| cache.attend(layer, queries, &own));
    }
    hidden
}
