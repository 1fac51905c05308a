//! Where the sampler's keys and values lie, and attention over them.

use anyhow::{Context, Result};
use arc_kernels::{Attending, Fp32Kernels, Kernels, Memory, Queries};
use tch::{Kind, Tensor};

use crate::attention::{KeysValues, future_mask, shape_of};
use crate::config::ModelConfig;
use crate::runtime::Runtime;
use crate::slices::{filled, filled_with_floats, floats, numbers};

pub(crate) enum Store {
    /// `[layers, 2, slots, G, max_tokens, D]`
    Whole(Tensor),
    /// By layer and slot. It grows as it is used, and slots share what they have in common.
    Blocks(Kernels, Vec<Vec<Memory>>),
}

/// Tokens that one step adds to a slot.
#[derive(Clone, Copy)]
pub(crate) struct Growth {
    pub(crate) slot: usize,
    pub(crate) before: usize,
    pub(crate) tokens: usize,
}

/// What all layers of a step need.
pub(crate) struct Step<'a> {
    growths: &'a [Growth],
    /// For a whole store: each token's slot and position.
    places: Vec<Tensor>,
    calls: Vec<Call>,
}

/// Queries that one attention call serves: a longer span, or single tokens in adjacent slots.
struct Call {
    first_slot: i64,
    slots: i64,
    queries: i64,
    /// `[slots, 1, H/G * queries, keys]`
    mask: Tensor,
    /// For single tokens, if there are kernels for them, with each slot's number of keys.
    kernels: Option<(Fp32Kernels, Vec<usize>)>,
}

impl Growth {
    pub(crate) fn positions(&self) -> std::ops::Range<usize> {
        self.before..self.before + self.tokens
    }
}

impl Store {
    pub(crate) fn new(
        config: &ModelConfig,
        runtime: Runtime,
        slots: usize,
        max_tokens: usize,
    ) -> Result<Self> {
        let (layers, groups) = (config.num_hidden_layers, config.num_key_value_heads);
        if let Some(kernels) = runtime.kernels_for(config.head_dim) {
            let empty = Memory::new(groups as usize, config.head_dim as usize);
            return Ok(Self::Blocks(kernels, vec![vec![empty; slots]; layers as usize]));
        }
        let shape = [layers, 2, slots as i64, groups, max_tokens as i64, config.head_dim];
        // Zeros: a masked key is still multiplied, so it must not be NaN.
        let whole = Tensor::f_zeros(shape, runtime.options());
        Ok(Self::Whole(
            whole.context("cannot allocate the sampler's cache; lower `sampler.memory_gb`")?,
        ))
    }

    /// Gives `slot`, which has the first `own` of them, the first `length` tokens of `source`.
    pub(crate) fn share(&mut self, slot: usize, own: usize, source: usize, length: usize) {
        match self {
            Self::Whole(store) => {
                let part = |slot: usize| {
                    store.select(2, slot as i64).narrow(3, own as i64, (length - own) as i64)
                };
                // Through a copy, as libtorch cannot tell that two views of one buffer are apart.
                part(slot).copy_(&part(source).copy());
            }
            Self::Blocks(_, layers) => {
                layers.iter_mut().for_each(|slots| slots[slot] = slots[source].clone());
            }
        }
    }

    /// The growths must be in slot order.
    pub(crate) fn step<'a>(
        &self,
        config: &ModelConfig,
        runtime: Runtime,
        growths: &'a [Growth],
    ) -> Step<'a> {
        if let Self::Blocks(..) = self {
            return Step { growths, places: Vec::new(), calls: Vec::new() };
        }
        let slots = runtime.indices(growths.iter().flat_map(|g| g.positions().map(|_| g.slot)));
        let places = vec![slots, runtime.indices(growths.iter().flat_map(Growth::positions))];
        let together = |a: &Growth, b: &Growth| a.tokens.max(b.tokens) == 1 && a.slot + 1 == b.slot;
        let calls = growths.chunk_by(together).map(|growths| Call::new(config, runtime, growths));
        Step { growths, places, calls: calls.collect() }
    }

    /// Stores the step's keys and values in one layer, and attends its queries `[T, H, D]`.
    pub(crate) fn attend(
        &mut self,
        layer: usize,
        step: &Step,
        queries: &Tensor,
        own: &KeysValues,
    ) -> Tensor {
        match self {
            Self::Whole(store) => {
                let store = store.get(layer as i64);
                let mut store = KeysValues { keys: store.get(0), values: store.get(1) };
                let places = [Some(&step.places[0]), None, Some(&step.places[1])];
                let _ = store.keys.index_put_(&places, &own.keys, false);
                let _ = store.values.index_put_(&places, &own.values, false);
                let counts: Vec<i64> =
                    step.calls.iter().map(|call| call.slots * call.queries).collect();
                let parts = step.calls.iter().zip(queries.split_with_sizes(counts, 0));
                Tensor::cat(&parts.map(|(call, q)| call.attend(&q, &store)).collect::<Vec<_>>(), 0)
            }
            Self::Blocks(kernels, layers) => {
                let (shape, slots, mut start) =
                    (shape_of(queries, &own.keys), &mut layers[layer], 0);
                let (keys, values) = (numbers(&own.keys), numbers(&own.values));
                for &Growth { slot, before, tokens } in step.growths {
                    let new = start..start + tokens * shape.groups * shape.size;
                    start = new.end;
                    slots[slot].truncate(before);
                    slots[slot].extend(&keys[new.clone()], &values[new]);
                }
                let sequences = step
                    .growths
                    .iter()
                    .map(|g| Queries { tokens: g.tokens, memory: &slots[g.slot] });
                let (sequences, mut log_sums) =
                    (sequences.collect::<Vec<_>>(), vec![0.0; queries.numel() / shape.size]);
                filled(&queries.size(), |out| {
                    kernels.attend(shape, &sequences, numbers(queries), out, &mut log_sums);
                })
            }
        }
    }
}

impl Call {
    fn new(config: &ModelConfig, runtime: Runtime, growths: &[Growth]) -> Self {
        let lengths = || growths.iter().map(|growth| growth.positions().end);
        let (slots, queries) = (growths.len() as i64, growths[0].tokens as i64);
        let keys = lengths().max().unwrap_or(0) as i64;
        let shared_heads = config.num_attention_heads / config.num_key_value_heads;
        let mask = if queries == 1 {
            let places = Tensor::arange(keys, (Kind::Int64, runtime.device));
            let beyond = places.ge_tensor(&runtime.indices(lengths()).view([-1, 1, 1, 1]));
            beyond.to_kind(runtime.kind).masked_fill(&beyond, f64::NEG_INFINITY)
        } else {
            future_mask(queries, keys, runtime.options()).repeat([1, 1, shared_heads, 1])
        };
        let kernels = runtime.fp32_kernels_for(config.head_dim).filter(|_| queries == 1);
        let kernels = kernels.map(|kernels| (kernels, lengths().collect()));
        Self { first_slot: growths[0].slot as i64, slots, queries, mask, kernels }
    }

    /// `[slots * queries, H, D]` to the same.
    fn attend(&self, queries: &Tensor, store: &KeysValues) -> Tensor {
        if let Some((kernels, lengths)) = &self.kernels {
            return self.attend_with(*kernels, lengths, &queries.contiguous(), store);
        }
        let keys = self.mask.size()[3];
        let seen = store.map(|x| x.narrow(0, self.first_slot, self.slots).narrow(2, 0, keys));
        let (heads, size, groups) = (queries.size()[1], queries.size()[2], seen.keys.size()[1]);
        // The heads that share keys become more queries, so the cache is never expanded.
        let q = queries.view([self.slots, self.queries, heads, size]).transpose(1, 2);
        let q = q.reshape([self.slots, groups, -1, size]);
        let (k, v, mask) = (&seen.keys, &seen.values, Some(&self.mask));
        Tensor::scaled_dot_product_attention(&q, k, v, mask, 0.0, false, None, false)
            .reshape([self.slots, heads, self.queries, size])
            .transpose(1, 2)
            .reshape([-1, heads, size])
    }

    fn attend_with(
        &self,
        kernels: Fp32Kernels,
        lengths: &[usize],
        queries: &Tensor,
        store: &KeysValues,
    ) -> Tensor {
        let [groups, room, size] = [1, 2, 3].map(|axis| store.keys.size()[axis] as usize);
        let (keys, values) = (floats(&store.keys), floats(&store.values));
        let (first, shared) =
            (self.first_slot as usize, queries.numel() / (lengths.len() * groups));
        filled_with_floats(&queries.size(), |out| {
            let heads = floats(queries).chunks(shared).zip(out.chunks_mut(shared));
            let all = heads.enumerate().map(|(at, (queries, out))| {
                let start = (first * groups + at) * room * size;
                let seen = start..start + lengths[at / groups] * size;
                Attending { queries, keys: &keys[seen.clone()], values: &values[seen], out }
            });
            kernels.attend(size, all);
        })
    }
}
