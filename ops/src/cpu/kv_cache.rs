//! The sampler's paged KV cache on the CPU kernels, in bf16 and in fp32.

use anyhow::Result;
use tch::Tensor;

use super::slices::{bf16_slice, f32_slice, new_bf16, new_f32};
use crate::attention::KeysValues;
use crate::kernels::{Fp32Kernels, Heads, Kernels, PageTile, Pages};
use crate::kv_cache::{
    CacheShape, KvCache, PlainCache, Span, TileLimits, place_spans, plan_tiles, slots,
};

/// A CPU has few cores to keep busy, so no run of pages is split.
const LIMITS: TileLimits = TileLimits { max_tokens: 16, target_tiles: 1 };
/// In fp32, libtorch attends a span of at least this many tokens faster than the kernels do.
const LONG_SPAN: usize = 16;

/// Keeps its pages in the kernels' own layout, and attends every span with the kernels.
pub(super) struct Bf16Cache {
    kernels: Kernels,
    layers: Vec<Pages>,
    /// The slot of each token of the current step.
    slots: Vec<usize>,
    /// The tiles of the current step.
    tiles: Vec<PageTile>,
}

/// Keeps its pages in a [`PlainCache`], which also attends the long spans. The kernels attend the
/// short spans.
pub(super) struct Fp32Cache {
    kernels: Fp32Kernels,
    plain: PlainCache,
    /// The tiles of the current step's short spans.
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
        for pages in &mut self.layers {
            pages.copy(from as usize, to as usize);
        }
    }

    fn begin_step(&mut self, spans: &[Span]) -> bool {
        self.slots = slots(spans).collect();
        self.tiles = plan_tiles(place_spans(spans), LIMITS);
        false
    }

    fn attend(&mut self, layer: usize, queries: &Tensor, own: &KeysValues) -> Tensor {
        let pages = &mut self.layers[layer];
        let own = own.map(Tensor::contiguous);
        pages.store(&self.slots, bf16_slice(&own.keys), bf16_slice(&own.values));

        new_bf16(&queries.size(), |out| {
            self.kernels.attend_pages(pages, &self.tiles, bf16_slice(&queries.contiguous()), out);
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
        let short_spans = place_spans(spans).filter(|placed| placed.span.tokens < LONG_SPAN);
        self.tiles = plan_tiles(short_spans, LIMITS);
        false
    }

    fn attend(&mut self, layer: usize, queries: &Tensor, own: &KeysValues) -> Tensor {
        self.plain.store(layer, own);

        let shape = heads_of(self.plain.tensors.shape);
        let pages = &self.plain.tensors.layers[layer];
        let keys_and_values = [f32_slice(&pages.keys.numbers), f32_slice(&pages.values.numbers)];
        let queries = queries.contiguous();

        // The kernels write zeros for the tokens of long spans, and the plain cache then fills
        // those in.
        let mut out = new_f32(&queries.size(), |out| {
            self.kernels.attend_pages(
                shape,
                keys_and_values,
                &self.tiles,
                f32_slice(&queries),
                out,
            );
        });
        self.plain.attend_into(layer, &queries, &mut out);
        out
    }
}

fn heads_of(shape: CacheShape) -> Heads {
    let [heads, groups, size] = shape.heads;
    Heads { heads: heads as usize, groups: groups as usize, size: size as usize }
}
