//! The sampler's cache under the CPU kernels.

use anyhow::Result;
use arc_kernels::{Attending, Fp32Kernels, Kernels, Memory, Queries};
use tch::Tensor;

use super::attention::heads_of;
use super::slices::{filled, filled_with_floats, floats, numbers};
use crate::attention::KeysValues;
use crate::kv_cache::{CacheShape, DenseCache, Growth, KvCache};

/// For bf16. It grows as it is used, and slots share what they have in common.
pub(super) struct BlockCache {
    kernels: Kernels,
    /// By layer and slot.
    layers: Vec<Vec<Memory>>,
    growths: Vec<Growth>,
}

/// The dense cache, whose single tokens the fp32 kernels attend.
pub(super) struct Fp32Cache(Fp32Kernels, DenseCache);

impl BlockCache {
    pub(super) fn new(kernels: Kernels, shape: CacheShape) -> Self {
        let empty = Memory::new(shape.heads[1] as usize, shape.heads[2] as usize);
        let layers = vec![vec![empty; shape.slots]; shape.layers as usize];
        Self { kernels, layers, growths: Vec::new() }
    }
}

impl KvCache for BlockCache {
    fn share(&mut self, slot: usize, _: usize, source: usize, _: usize) {
        self.layers.iter_mut().for_each(|slots| slots[slot] = slots[source].clone());
    }

    fn begin_step(&mut self, growths: &[Growth]) {
        growths.clone_into(&mut self.growths);
    }

    fn attend(&mut self, layer: usize, queries: &Tensor, own: &KeysValues) -> Tensor {
        let (shape, slots) = (heads_of(queries, &own.keys), &mut self.layers[layer]);
        let (own, mut start) = (own.map(Tensor::contiguous), 0);
        let (keys, values) = (numbers(&own.keys), numbers(&own.values));
        for &Growth { slot, before, tokens } in &self.growths {
            let new = start..start + tokens * shape.groups * shape.size;
            start = new.end;
            slots[slot].truncate(before);
            slots[slot].extend(&keys[new.clone()], &values[new]);
        }
        let each =
            self.growths.iter().map(|g| Queries { tokens: g.tokens, memory: &slots[g.slot] });
        let (each, mut log_sums) =
            (each.collect::<Vec<_>>(), vec![0.0; queries.numel() / shape.size]);
        filled(&queries.size(), |out| {
            self.kernels.attend(shape, &each, numbers(queries), out, &mut log_sums);
        })
    }
}

impl Fp32Cache {
    pub(super) fn new(kernels: Fp32Kernels, shape: CacheShape) -> Result<Self> {
        Ok(Self(kernels, DenseCache::new(shape)?))
    }
}

impl KvCache for Fp32Cache {
    fn share(&mut self, slot: usize, own: usize, source: usize, length: usize) {
        self.1.share(slot, own, source, length);
    }

    fn begin_step(&mut self, growths: &[Growth]) {
        self.1.begin_step(growths);
    }

    fn attend(&mut self, layer: usize, queries: &Tensor, own: &KeysValues) -> Tensor {
        self.1.attend_with(layer, queries, own, |batch, queries, cache| {
            match batch.growths[0].tokens {
                1 => attend_single_tokens(self.0, &batch.growths, &queries.contiguous(), cache),
                _ => batch.attend(queries, cache),
            }
        })
    }
}

fn attend_single_tokens(
    kernels: Fp32Kernels,
    growths: &[Growth],
    queries: &Tensor,
    cache: &KeysValues,
) -> Tensor {
    let [groups, room, size] = [1, 2, 3].map(|axis| cache.keys.size()[axis] as usize);
    let (keys, values) = (floats(&cache.keys), floats(&cache.values));
    let per_group = queries.numel() / (growths.len() * groups);
    filled_with_floats(&queries.size(), |out| {
        let heads = floats(queries).chunks(per_group).zip(out.chunks_mut(per_group));
        let all = heads.enumerate().map(|(at, (queries, out))| {
            let growth = growths[at / groups];
            let start = (growth.slot * groups + at % groups) * room * size;
            let seen = start..start + growth.positions().end * size;
            Attending { queries, keys: &keys[seen.clone()], values: &values[seen], out }
        });
        kernels.attend(size, all);
    })
}
