//! Computes the scheduler's steps. The host waits for the device once in each, for the drawn tokens.

use anyhow::Result;
use arc_ops::kernels::PAGE_TOKENS;
use arc_ops::{Angles, CacheShape, KvCache, MOST_REPLAYED_TOKENS, Span};
use tch::Tensor;

use super::graphs::{Graphs, Inputs, padded};
use super::pages::PADDING_PAGE;
use super::scheduler::Step;
use super::stats::EngineStats;
use super::weights::Weights;
use crate::native::block::Hidden;
use crate::native::layers::Native;
use crate::native::rope;
use crate::runtime::Capture;

pub(super) struct Runner {
    cache: Box<dyn KvCache>,
    /// They hold the addresses of the cache and of the weights.
    graphs: Option<Graphs>,
}

impl Runner {
    /// With so many pages for the scheduler.
    pub(super) fn new(decoder: &Native, pages: usize) -> Result<Self> {
        let (config, runtime) = (&decoder.config, decoder.runtime);
        let (layers, heads) = (config.num_hidden_layers, config.heads());
        let shape = CacheShape { layers, heads, pages: pages + 1, options: runtime.options() };
        Ok(Self { cache: runtime.ops().kv_cache(shape)?, graphs: None })
    }

    /// Drops the graphs. With `capture`, new ones are captured as they are needed.
    pub(super) fn reset_graphs(&mut self, capture: Option<Capture>) {
        self.graphs = capture.filter(|_| self.cache.has_fixed_buffers()).map(Graphs::new);
    }

    /// The final norm at the step's rows. It fails only through a graph.
    pub(super) fn forward(
        &mut self,
        weights: &Weights,
        step: &Step,
        stats: &mut EngineStats,
    ) -> Result<Tensor> {
        let (decoder, cache) = (&weights.decoder, &mut *self.cache);
        let (mut ids, mut spans) = (step.ids.clone(), step.spans.clone());
        if self.graphs.is_some() && ids.len() <= MOST_REPLAYED_TOKENS {
            let tokens = padded(ids.len()) - ids.len();
            debug_assert!(tokens <= PAGE_TOKENS);
            ids.resize(ids.len() + tokens, 0);
            spans.extend((tokens > 0).then(|| Span {
                pages: vec![PADDING_PAGE],
                before: 0,
                tokens,
            }));
        }
        let positions = spans.iter().flat_map(Span::positions);
        let [cos, sin] = rope::cos_and_sin(&decoder.config, decoder.runtime, positions);
        let inputs = [decoder.embeddings(ids), cos, sin];
        let rows = decoder.runtime.indices(step.rows.iter().copied());
        step.copies.iter().for_each(|&[from, to]| cache.copy_page(from, to));

        let is_replayable = cache.begin_step(&spans);
        let Some(graphs) = self.graphs.as_mut().filter(|_| is_replayable) else {
            let hidden = layers(weights, cache, &inputs);
            return Ok(if step.rows.is_empty() {
                rows
            } else {
                decoder.final_states(hidden, &rows).1
            });
        };
        let (normed, was_replayed) = graphs.run(inputs, |inputs| {
            layers(weights, cache, inputs).normed(decoder.runtime.ops(), decoder.final_norm()).1
        })?;
        stats.replayed_steps += usize::from(was_replayed);
        Ok(normed.index_select(0, &rows))
    }
}

fn layers(weights: &Weights, cache: &mut dyn KvCache, [embedded, cos, sin]: &Inputs) -> Hidden {
    let Weights { decoder, lora, .. } = weights;
    let angles = Angles::new(cos.shallow_clone(), sin.shallow_clone(), decoder.runtime.kind);
    (0..decoder.layers.len()).fold(Hidden::new(embedded.shallow_clone()), |hidden, layer| {
        let attend = |queries: &Tensor, own| cache.attend(layer, queries, &own);
        decoder.block(layer, lora, &angles).infer(hidden, attend)
    })
}
