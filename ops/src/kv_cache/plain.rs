//! Pages in tensors, and libtorch's attention over a gathered copy of them.

use anyhow::Result;
use tch::{Device, Tensor};

use super::cache::{CacheShape, KvCache, Span, placed, slots};
use crate::attention::KeysValues;
use crate::kernels::PAGE_TOKENS;
use crate::upload::upload;

/// Bounds the gathered copy, unless one sequence is longer.
const PAGES_AT_ONCE: usize = 512;

pub(crate) struct PageTensors {
    pub(crate) shape: CacheShape,
    /// `[G, pages, PAGE_TOKENS, D]` each.
    pub(crate) layers: Vec<KeysValues>,
    /// A masked key is still multiplied, so a page is zeroed before its first use. On a CPU the
    /// pages from this one on have not been, and so take no memory yet.
    zeroed: usize,
}

pub(crate) struct PlainCache {
    pub(crate) tensors: PageTensors,
    slots: Tensor,
    batches: Vec<Batch>,
}

/// Spans of as many tokens, which one call attends.
struct Batch {
    /// Their tokens' places in the step.
    places: Tensor,
    /// Each span's pages, padded to the same number.
    pages: Tensor,
    /// `[spans, 1, H/G * tokens, keys]`: what each query sees.
    mask: Tensor,
}

impl PageTensors {
    pub(crate) fn new(shape: CacheShape) -> Result<Self> {
        let CacheShape { layers, heads: [_, groups, size], pages, options } = shape;
        let empty = || Tensor::f_empty([groups, pages as i64, PAGE_TOKENS as i64, size], options);
        let layers = (0..layers).map(|_| Ok(KeysValues { keys: empty()?, values: empty()? }));
        let mut tensors = Self { shape, layers: layers.collect::<Result<_>>()?, zeroed: 0 };
        tensors.zero_up_to(if options.1.is_cuda() { pages } else { 0 });
        Ok(tensors)
    }

    pub(crate) fn copy_page(&mut self, from: u32, to: u32) {
        self.zero_up_to(to as usize + 1);
        for all in self.all() {
            all.select(1, to.into()).copy_(&all.select(1, from.into()).copy());
        }
    }

    pub(crate) fn prepare(&mut self, spans: &[Span]) {
        let last = spans.iter().flat_map(|span| &span.pages).max();
        self.zero_up_to(last.map_or(0, |last| *last as usize + 1));
    }

    fn zero_up_to(&mut self, end: usize) {
        if end > self.zeroed {
            self.all()
                .for_each(|all| drop(all.slice(1, self.zeroed as i64, end as i64, 1).zero_()));
            self.zeroed = end;
        }
    }

    fn all(&self) -> impl Iterator<Item = &Tensor> {
        self.layers.iter().flat_map(|layer| [&layer.keys, &layer.values])
    }
}

impl PlainCache {
    pub(crate) fn new(shape: CacheShape) -> Result<Self> {
        Ok(Self { tensors: PageTensors::new(shape)?, slots: Tensor::new(), batches: Vec::new() })
    }

    /// [`KvCache::begin_step`], where only the spans of at least `fewest` tokens will be attended.
    pub(crate) fn plan(&mut self, spans: &[Span], fewest: usize) {
        let shape = self.tensors.shape;
        self.tensors.prepare(spans);
        self.slots = indices(slots(spans), shape.options.1);
        let mut spans: Vec<_> = placed(spans).filter(|(_, span)| span.tokens >= fewest).collect();
        spans.sort_by_key(|(_, span)| std::cmp::Reverse((span.tokens, span.pages.len())));
        self.batches.clear();
        for alike in spans.chunk_by(|a, b| a.1.tokens == b.1.tokens) {
            let at_once = (PAGES_AT_ONCE / alike[0].1.pages.len()).max(1);
            self.batches.extend(alike.chunks(at_once).map(|spans| Batch::new(shape, spans)));
        }
    }

    pub(crate) fn store(&mut self, layer: usize, own: &KeysValues) {
        let cache = &self.tensors.layers[layer];
        for (all, new) in [(&cache.keys, &own.keys), (&cache.values, &own.values)] {
            let _ = all.flatten(1, 2).index_copy_(1, &self.slots, &new.transpose(0, 1));
        }
    }

    /// Sets the rows of `out` that the plan has batches for.
    pub(crate) fn attend_into(&self, layer: usize, queries: &Tensor, out: &mut Tensor) {
        for batch in &self.batches {
            let own = queries.index_select(0, &batch.places);
            let _ =
                out.index_copy_(0, &batch.places, &batch.attend(&own, &self.tensors.layers[layer]));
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
    /// The first span has the most pages.
    fn new(shape: CacheShape, spans: &[(usize, &Span)]) -> Self {
        let CacheShape { heads: [heads, groups, _], options: (kind, device), .. } = shape;
        let width = spans[0].1.pages.len();
        let pages = spans.iter().flat_map(|(_, span)| span.pages.iter().cycle().take(width));
        let places = spans.iter().flat_map(|&(place, span)| place..place + span.tokens);
        let positions = indices(spans.iter().flat_map(|(_, span)| span.positions()), device);
        let positions =
            positions.view([spans.len() as i64, 1, -1, 1]).repeat([1, 1, heads / groups, 1]);
        let is_later = indices(0..width * PAGE_TOKENS, device).gt_tensor(&positions);
        Self {
            places: indices(places, device),
            pages: indices(pages.map(|page| *page as usize), device),
            mask: is_later.to_kind(kind).masked_fill_(&is_later, f64::NEG_INFINITY),
        }
    }

    /// `[spans * tokens, H, D]` to the same.
    fn attend(&self, queries: &Tensor, cache: &KeysValues) -> Tensor {
        let (spans, groups) = (self.mask.size()[0], cache.keys.size()[0]);
        let (heads, size) = (queries.size()[1], queries.size()[2]);
        let seen = cache.map(|all| {
            all.index_select(1, &self.pages).view([groups, spans, -1, size]).transpose(0, 1)
        });
        // The heads that share keys become more queries, so the keys are never repeated.
        let q = queries.view([spans, -1, heads, size]).transpose(1, 2);
        let q = q.reshape([spans, groups, -1, size]);
        let (k, v, mask) = (&seen.keys, &seen.values, Some(&self.mask));
        Tensor::scaled_dot_product_attention(&q, k, v, mask, 0.0, false, None, false)
            .reshape([spans, heads, -1, size])
            .transpose(1, 2)
            .reshape([-1, heads, size])
    }
}

fn indices(numbers: impl Iterator<Item = usize>, device: Device) -> Tensor {
    let numbers: Vec<i64> = numbers.map(|number| number as i64).collect();
    upload(&Tensor::from_slice(&numbers), device)
}
