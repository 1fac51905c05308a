//! The paged cache under the CPU kernels.

use anyhow::Result;
use tch::Tensor;

use super::slices::{filled, filled_with_floats, floats, numbers};
use crate::attention::KeysValues;
use crate::kernels::{Fp32Kernels, Heads, Kernels, PageTile, Pages};
use crate::kv_cache::{CacheShape, KvCache, PlainCache, Span, TileLimits, placed, slots, tiles};

/// A few cores need no run of pages to be split.
const LIMITS: TileLimits = TileLimits { tokens: 16, wanted: 1 };
/// In fp32, libtorch attends a span of this many tokens faster than the kernels do.
const LONG_SPAN: usize = 16;

pub(super) struct Bf16Cache {
    kernels: Kernels,
    layers: Vec<Pages>,
    slots: Vec<usize>,
    tiles: Vec<PageTile>,
}

pub(super) struct Fp32Cache {
    kernels: Fp32Kernels,
    plain: PlainCache,
    tiles: Vec<PageTile>,
}

impl Bf16Cache {
    pub(super) fn new(kernels: Kernels, shape: CacheShape) -> Self {
        let layers = (0..shape.layers).map(|_| Pages::new(heads_of(shape))).collect();
        Self { kernels, layers, slots: Vec::new(), tiles: Vec::new() }
    }
}

impl KvCache for Bf16Cache {
    fn copy_page(&mut self, from: u32, to: u32) {
        self.layers.iter_mut().for_each(|pages| pages.copy(from as usize, to as usize));
    }

    fn begin_step(&mut self, spans: &[Span]) -> bool {
        (self.slots, self.tiles) = (slots(spans).collect(), tiles(placed(spans), LIMITS));
        false
    }

    fn attend(&mut self, layer: usize, queries: &Tensor, own: &KeysValues) -> Tensor {
        let (pages, own) = (&mut self.layers[layer], own.map(Tensor::contiguous));
        pages.store(&self.slots, numbers(&own.keys), numbers(&own.values));
        filled(&queries.size(), |out| {
            self.kernels.attend_pages(pages, &self.tiles, numbers(&queries.contiguous()), out);
        })
    }
}

impl Fp32Cache {
    pub(super) fn new(kernels: Fp32Kernels, shape: CacheShape) -> Result<Self> {
        Ok(Self { kernels, plain: PlainCache::new(shape)?, tiles: Vec::new() })
    }
}

impl KvCache for Fp32Cache {
    fn copy_page(&mut self, from: u32, to: u32) {
        self.plain.copy_page(from, to);
    }

    fn begin_step(&mut self, spans: &[Span]) -> bool {
        self.plain.plan(spans, LONG_SPAN);
        self.tiles = tiles(placed(spans).filter(|(_, span)| span.tokens < LONG_SPAN), LIMITS);
        false
    }

    fn attend(&mut self, layer: usize, queries: &Tensor, own: &KeysValues) -> Tensor {
        self.plain.store(layer, own);
        let (shape, cache) =
            (heads_of(self.plain.tensors.shape), &self.plain.tensors.layers[layer]);
        let (cache, queries) = ([floats(&cache.keys), floats(&cache.values)], queries.contiguous());
        let mut out = filled_with_floats(&queries.size(), |out| {
            self.kernels.attend_pages(shape, cache, &self.tiles, floats(&queries), out);
        });
        self.plain.attend_into(layer, &queries, &mut out);
        out
    }
}

fn heads_of(shape: CacheShape) -> Heads {
    let [heads, groups, size] = shape.heads.map(|count| count as usize);
    Heads { heads, groups, size }
}
