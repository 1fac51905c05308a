//! The [`KvCache`] trait, and the spans that describe one forward pass (a step) to a cache.

use std::ops::Range;

use tch::{Device, Kind, Tensor};

use crate::attention::KeysValues;
use crate::kernels::PAGE_TOKENS;

/// The most tokens in a step that a CUDA graph can replay.
pub const MOST_REPLAYED_TOKENS: usize = 256;

/// A paged KV cache for all layers. For each step, call [`KvCache::begin_step`] once, and then
/// [`KvCache::attend`] for each layer.
pub trait KvCache {
    /// Copies one page to another, in every layer.
    fn copy_page(&mut self, from: u32, to: u32);

    /// Prepares what all layers of a step need, and returns whether a CUDA graph can replay the
    /// step. In all replayable steps with the same number of tokens, [`KvCache::attend`] makes
    /// exactly the same calls on exactly the same buffers.
    fn begin_step(&mut self, spans: &[Span]) -> bool;

    /// Stores the step's keys and values `own` in one layer, and returns the attention of the
    /// step's `queries`. Both `queries` and the result are `[T, H, D]`.
    fn attend(&mut self, layer: usize, queries: &Tensor, own: &KeysValues) -> Tensor;

    /// Whether any step of this cache can be replayable.
    fn has_fixed_buffers(&self) -> bool {
        false
    }
}

#[derive(Clone, Copy, Debug)]
pub struct CacheShape {
    pub layers: i64,
    /// `[H, G, D]`
    pub heads: [i64; 3],
    /// The number of pages in each layer. A page holds [`PAGE_TOKENS`] tokens.
    pub pages: usize,
    /// The model's dtype, and the device.
    pub options: (Kind, Device),
    /// Whether keys and values are stored in FP8, and not in the model's dtype.
    pub fp8: bool,
}

/// The tokens that one step adds to one sequence.
#[derive(Clone, Debug)]
pub struct Span {
    /// The sequence's pages, up to the page of its last new token. A page that this span writes
    /// must not appear in any other span.
    pub pages: Vec<u32>,
    /// The sequence's length before the step.
    pub before: usize,
    /// The number of new tokens.
    pub tokens: usize,
}

impl Span {
    /// The positions of the new tokens in their sequence.
    pub fn positions(&self) -> Range<usize> {
        self.before..self.before + self.tokens
    }

    /// Where the cache stores the token at `position`: `page * PAGE_TOKENS + offset`.
    fn slot(&self, position: usize) -> usize {
        let page = self.pages[position / PAGE_TOKENS] as usize;
        page * PAGE_TOKENS + position % PAGE_TOKENS
    }
}

/// A span, and where its tokens lie among the `T` tokens of the step.
#[derive(Clone, Copy)]
pub(crate) struct PlacedSpan<'a> {
    pub(crate) span: &'a Span,
    first_token: usize,
}

impl PlacedSpan<'_> {
    /// The indices of the span's tokens in the step.
    pub(crate) fn token_indices(&self) -> Range<usize> {
        self.first_token..self.first_token + self.span.tokens
    }
}

/// The slot of each token of a step.
pub(crate) fn slots(spans: &[Span]) -> impl Iterator<Item = usize> {
    spans.iter().flat_map(|span| span.positions().map(|position| span.slot(position)))
}

/// Lays a step's spans end to end.
pub(crate) fn place_spans(spans: &[Span]) -> impl Iterator<Item = PlacedSpan<'_>> {
    let mut next_token = 0;
    spans.iter().map(move |span| {
        let first_token = next_token;
        next_token += span.tokens;
        PlacedSpan { span, first_token }
    })
}
