//! What every kind of cache offers, and how a step is described to it.

use std::ops::Range;

use tch::{Device, Kind, Tensor};

use crate::attention::KeysValues;
use crate::kernels::PAGE_TOKENS;

/// A step of more tokens is never replayable.
pub const MOST_REPLAYED_TOKENS: usize = 256;

pub trait KvCache {
    fn copy_page(&mut self, from: u32, to: u32);

    /// Prepares what all layers of a step need, and says whether the step is replayable: whether
    /// [`KvCache::attend`] will make the very calls, on the very buffers, of every other
    /// replayable step of as many tokens.
    fn begin_step(&mut self, spans: &[Span]) -> bool;

    /// Stores the step's keys and values in one layer, and attends its queries `[T, H, D]`.
    fn attend(&mut self, layer: usize, queries: &Tensor, own: &KeysValues) -> Tensor;

    /// Whether any step can be replayable.
    fn has_fixed_buffers(&self) -> bool {
        false
    }
}

#[derive(Clone, Copy, Debug)]
pub struct CacheShape {
    pub layers: i64,
    /// `[H, G, D]`
    pub heads: [i64; 3],
    pub pages: usize,
    pub options: (Kind, Device),
}

/// Tokens that one step adds to a sequence.
#[derive(Clone, Debug)]
pub struct Span {
    /// The sequence's pages up to the last new token. No other span has a page that this one writes.
    pub pages: Vec<u32>,
    /// Its length so far.
    pub before: usize,
    pub tokens: usize,
}

impl Span {
    pub fn positions(&self) -> Range<usize> {
        self.before..self.before + self.tokens
    }
}

/// Where each token of a step is stored, counting the tokens of all pages.
pub(crate) fn slots(spans: &[Span]) -> impl Iterator<Item = usize> {
    spans.iter().flat_map(|span| {
        let slot =
            |at: usize| span.pages[at / PAGE_TOKENS] as usize * PAGE_TOKENS + at % PAGE_TOKENS;
        span.positions().map(slot)
    })
}

/// Each span with the place of its first token in the step.
pub(crate) fn placed(spans: &[Span]) -> impl Iterator<Item = (usize, &Span)> + Clone {
    spans.iter().scan(0, |next, span| Some((std::mem::replace(next, *next + span.tokens), span)))
}
