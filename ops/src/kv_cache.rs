//! The sampler's keys and values, and attention over them.

use std::ops::Range;

use anyhow::{Context, Result};
use tch::{Device, Kind, Tensor};

use crate::attention::{KeysValues, future_mask};

/// Keys and values for some slots, each of which holds one sequence.
pub trait KvCache {
    /// Gives `slot`, which has the first `own` of them, the first `length` tokens of `source`.
    fn share(&mut self, slot: usize, own: usize, source: usize, length: usize);

    /// Prepares what all layers of a step need. The growths must be in slot order.
    fn begin_step(&mut self, growths: &[Growth]);

    /// Stores the step's keys and values in one layer, and attends its queries `[T, H, D]`.
    fn attend(&mut self, layer: usize, queries: &Tensor, own: &KeysValues) -> Tensor;
}

#[derive(Clone, Copy, Debug)]
pub struct CacheShape {
    pub layers: i64,
    /// `[H, G, D]`
    pub heads: [i64; 3],
    pub slots: usize,
    pub max_tokens: usize,
    pub options: (Kind, Device),
}

/// Tokens that one step adds to a slot.
#[derive(Clone, Copy, Debug)]
pub struct Growth {
    pub slot: usize,
    /// Its length so far.
    pub before: usize,
    pub tokens: usize,
}

impl Growth {
    pub fn positions(&self) -> Range<usize> {
        self.before..self.before + self.tokens
    }
}

/// One tensor with room for every slot's longest sequence.
pub(crate) struct DenseCache {
    shape: CacheShape,
    /// `[layers, 2, slots, G, max_tokens, D]`
    all: Tensor,
    /// Each of the step's tokens' slot and position.
    places: Vec<Tensor>,
    batches: Vec<Batch>,
}

/// Queries that one attention call serves: a longer span, or single tokens in adjacent slots.
pub(crate) struct Batch {
    pub(crate) growths: Vec<Growth>,
    /// `[slots, 1, H/G * queries, keys]`
    mask: Tensor,
}

impl DenseCache {
    pub(crate) fn new(shape: CacheShape) -> Result<Self> {
        let CacheShape { layers, heads: [_, groups, size], slots, max_tokens, options } = shape;
        // Zeros: a masked key is still multiplied, so it must not be NaN.
        let all =
            Tensor::f_zeros([layers, 2, slots as i64, groups, max_tokens as i64, size], options)
                .context("cannot allocate the sampler's cache; lower `sampler.memory_gb`")?;
        Ok(Self { shape, all, places: Vec::new(), batches: Vec::new() })
    }

    /// [`KvCache::attend`], with `attend` given each batch, its queries and the layer's cache.
    pub(crate) fn attend_with(
        &mut self,
        layer: usize,
        queries: &Tensor,
        own: &KeysValues,
        attend: impl Fn(&Batch, &Tensor, &KeysValues) -> Tensor,
    ) -> Tensor {
        let layer = self.all.get(layer as i64);
        let mut cache = KeysValues { keys: layer.get(0), values: layer.get(1) };
        let places = [Some(&self.places[0]), None, Some(&self.places[1])];
        let _ = cache.keys.index_put_(&places, &own.keys, false);
        let _ = cache.values.index_put_(&places, &own.values, false);
        let tokens = |batch: &Batch| (batch.growths.len() * batch.growths[0].tokens) as i64;
        let counts: Vec<i64> = self.batches.iter().map(tokens).collect();
        let parts = self.batches.iter().zip(queries.split_with_sizes(counts, 0));
        Tensor::cat(&parts.map(|(batch, q)| attend(batch, &q, &cache)).collect::<Vec<_>>(), 0)
    }
}

impl KvCache for DenseCache {
    fn share(&mut self, slot: usize, own: usize, source: usize, length: usize) {
        let part = |slot: usize| {
            self.all.select(2, slot as i64).narrow(3, own as i64, (length - own) as i64)
        };
        // Through a copy, as libtorch cannot tell that two views of one buffer are apart.
        part(slot).copy_(&part(source).copy());
    }

    fn begin_step(&mut self, growths: &[Growth]) {
        let device = self.shape.options.1;
        self.places = vec![
            indices(growths.iter().flat_map(|g| g.positions().map(|_| g.slot)), device),
            indices(growths.iter().flat_map(Growth::positions), device),
        ];
        let together = |a: &Growth, b: &Growth| a.tokens.max(b.tokens) == 1 && a.slot + 1 == b.slot;
        self.batches = growths.chunk_by(together).map(|run| Batch::new(self.shape, run)).collect();
    }

    fn attend(&mut self, layer: usize, queries: &Tensor, own: &KeysValues) -> Tensor {
        self.attend_with(layer, queries, own, Batch::attend)
    }
}

impl Batch {
    fn new(shape: CacheShape, growths: &[Growth]) -> Self {
        let CacheShape { heads: [heads, groups, _], options: (kind, device), .. } = shape;
        let lengths = || growths.iter().map(|growth| growth.positions().end);
        let (queries, keys) = (growths[0].tokens as i64, lengths().max().unwrap_or(0) as i64);
        let mask = if queries == 1 {
            let places = Tensor::arange(keys, (Kind::Int64, device));
            let beyond = places.ge_tensor(&indices(lengths(), device).view([-1, 1, 1, 1]));
            beyond.to_kind(kind).masked_fill(&beyond, f64::NEG_INFINITY)
        } else {
            future_mask(queries, keys, shape.options).repeat([1, 1, heads / groups, 1])
        };
        Self { growths: growths.to_vec(), mask }
    }

    /// `[slots * queries, H, D]` to the same.
    pub(crate) fn attend(&self, queries: &Tensor, cache: &KeysValues) -> Tensor {
        let (first, slots) = (self.growths[0].slot as i64, self.growths.len() as i64);
        let seen = cache.map(|x| x.narrow(0, first, slots).narrow(2, 0, self.mask.size()[3]));
        let (heads, size, groups) = (queries.size()[1], queries.size()[2], seen.keys.size()[1]);
        // The heads that share keys become more queries, so the cache is never expanded.
        let q = queries.view([slots, -1, heads, size]).transpose(1, 2);
        let q = q.reshape([slots, groups, -1, size]);
        let (k, v, mask) = (&seen.keys, &seen.values, Some(&self.mask));
        Tensor::scaled_dot_product_attention(&q, k, v, mask, 0.0, false, None, false)
            .reshape([slots, heads, -1, size])
            .transpose(1, 2)
            .reshape([-1, heads, size])
    }
}

fn indices(numbers: impl Iterator<Item = usize>, device: Device) -> Tensor {
    Tensor::from_slice(&numbers.map(|number| number as i64).collect::<Vec<_>>()).to(device)
}
