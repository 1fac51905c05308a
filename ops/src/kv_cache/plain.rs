//! The plain twin of paged attention: gathers each sequence's pages into a dense copy, and calls
//! libtorch's `scaled_dot_product_attention` with a mask.

use std::cmp::Reverse;

use anyhow::Result;
use tch::{Device, Tensor};

use super::cache::{CacheShape, KvCache, PlacedSpan, Span, place_spans, slots};
use super::page_tensors::{LayerPages, PageTensors, Pages};
use crate::attention::KeysValues;
use crate::kernels::PAGE_TOKENS;
use crate::upload::upload;

/// The most pages that one batch gathers, unless a single sequence has more.
const PAGES_AT_ONCE: usize = 512;

pub(crate) struct PlainCache {
    pub(crate) tensors: PageTensors,
    /// `[T]`: the slot of each token of the current step.
    slots: Tensor,
    batches: Vec<Batch>,
}

/// Spans with the same number of new tokens, which one call attends together.
struct Batch {
    /// `[spans * tokens]`: the indices of the spans' tokens in the step.
    token_indices: Tensor,
    /// `[spans * pages]`: each span's pages, padded to the same number by repeating them.
    pages: Tensor,
    /// `[spans, 1, H/G * tokens, keys]`: zero where a query sees a key, and minus infinity
    /// elsewhere.
    mask: Tensor,
}

impl PlainCache {
    pub(crate) fn new(shape: CacheShape) -> Result<Self> {
        Ok(Self { tensors: PageTensors::new(shape)?, slots: Tensor::new(), batches: Vec::new() })
    }

    /// Prepares a step. All spans will be stored, but only spans of at least `min_tokens` tokens
    /// will be attended.
    pub(crate) fn plan(&mut self, spans: &[Span], min_tokens: usize) {
        let shape = self.tensors.shape;
        let (_, device) = shape.options;
        self.tensors.zero_new_pages(spans);
        self.slots = index_tensor(slots(spans), device);

        let mut spans: Vec<PlacedSpan> =
            place_spans(spans).filter(|placed| placed.span.tokens >= min_tokens).collect();
        spans.sort_by_key(|placed| Reverse((placed.span.tokens, placed.span.pages.len())));

        self.batches.clear();
        for same_length in spans.chunk_by(|a, b| a.span.tokens == b.span.tokens) {
            let most_pages = same_length[0].span.pages.len();
            let spans_per_batch = (PAGES_AT_ONCE / most_pages).max(1);
            for batch_spans in same_length.chunks(spans_per_batch) {
                self.batches.push(Batch::new(shape, batch_spans));
            }
        }
    }

    /// Writes the step's keys and values, `[T, G, D]` each, to their slots in one layer.
    pub(crate) fn store(&mut self, layer: usize, own: &KeysValues) {
        let cache = &self.tensors.layers[layer];
        cache.keys.store(&self.slots, &own.keys);
        cache.values.store(&self.slots, &own.values);
    }

    /// Attends the spans that [`PlainCache::plan`] selected, and writes their rows of `out`,
    /// `[T, H, D]`. The other rows stay as they are.
    pub(crate) fn attend_into(&self, layer: usize, queries: &Tensor, out: &mut Tensor) {
        for batch in &self.batches {
            let batch_queries = queries.index_select(0, &batch.token_indices);
            let attended = batch.attend(&batch_queries, &self.tensors.layers[layer]);
            let _ = out.index_copy_(0, &batch.token_indices, &attended);
        }
    }
}

impl KvCache for PlainCache {
    fn copy_page(&mut self, from: u32, to: u32) {
        self.tensors.copy_page(from, to);
    }

    fn begin_step(&mut self, spans: &[Span]) -> bool {
        self.plan(spans, 1);
        false
    }

    fn attend(&mut self, layer: usize, queries: &Tensor, own: &KeysValues) -> Tensor {
        let mut out = queries.empty_like();
        self.store(layer, own);
        self.attend_into(layer, queries, &mut out);
        out
    }
}

impl Batch {
    /// The first of `spans` must have the most pages.
    fn new(shape: CacheShape, spans: &[PlacedSpan]) -> Self {
        let [heads, groups, _] = shape.heads;
        let (kind, device) = shape.options;
        let page_count = spans[0].span.pages.len();

        let pages =
            spans.iter().flat_map(|placed| placed.span.pages.iter().cycle().take(page_count));
        let token_indices = spans.iter().flat_map(PlacedSpan::token_indices);
        let positions =
            index_tensor(spans.iter().flat_map(|placed| placed.span.positions()), device);

        // [spans, 1, H/G * tokens, 1]
        let query_positions =
            positions.view([spans.len() as i64, 1, -1, 1]).repeat([1, 1, heads / groups, 1]);
        // The padding pages come after every query, so this masks them too.
        let is_later =
            index_tensor(0..page_count * PAGE_TOKENS, device).gt_tensor(&query_positions);

        Self {
            token_indices: index_tensor(token_indices, device),
            pages: index_tensor(pages.map(|page| *page as usize), device),
            mask: is_later.to_kind(kind).masked_fill_(&is_later, f64::NEG_INFINITY),
        }
    }

    /// Both `queries` and the result are `[spans * tokens, H, D]`.
    fn attend(&self, queries: &Tensor, cache: &LayerPages) -> Tensor {
        let spans = self.mask.size()[0];
        let groups = cache.keys.numbers.size()[0];
        let heads = queries.size()[1];
        let head_size = queries.size()[2];

        // [spans, G, keys, D]
        let gather = |pages: &Pages| {
            let gathered = pages.gather(&self.pages, queries.kind());
            gathered.view([groups, spans, -1, head_size]).transpose(0, 1)
        };
        let keys = &gather(&cache.keys);
        let values = &gather(&cache.values);
        // The heads that share keys become more queries, so the keys are never repeated.
        let by_head = queries.view([spans, -1, heads, head_size]).transpose(1, 2);
        // [spans, G, H/G * tokens, D]
        let grouped = by_head.reshape([spans, groups, -1, head_size]);

        let mask = Some(&self.mask);
        Tensor::scaled_dot_product_attention(&grouped, keys, values, mask, 0.0, false, None, false)
            .reshape([spans, heads, -1, head_size])
            .transpose(1, 2)
            .reshape([-1, heads, head_size])
    }
}

/// A flat int64 tensor on `device`.
fn index_tensor(indices: impl Iterator<Item = usize>, device: Device) -> Tensor {
    let indices: Vec<i64> = indices.map(|index| index as i64).collect();
    upload(&Tensor::from_slice(&indices), device)
}
