//! The sampler's keys and values: a slot for each sequence, kept across its turns.

use anyhow::{Context, Result};
use tch::{Kind, Tensor};

use crate::adapter::LowRank;
use crate::attention::{KeysValues, future_mask};
use crate::decoder::Decoder;

pub(crate) struct Cache<'a> {
    decoder: &'a Decoder,
    /// `[layers, 2, slots, G, max_tokens, D]`
    store: Tensor,
    /// The ids whose keys and values each slot holds. They outlast the sequence that made them.
    held: Vec<Vec<u32>>,
}

/// Tokens to add to a slot.
pub(crate) struct Span<'a> {
    pub(crate) slot: usize,
    pub(crate) ids: &'a [u32],
}

/// Queries that one attention call serves: a longer span, or single tokens in adjacent slots.
struct Call {
    first_slot: i64,
    slots: i64,
    queries: i64,
    /// `[slots, 1, H/G * queries, keys]`
    mask: Tensor,
}

impl<'a> Cache<'a> {
    pub(crate) fn new(decoder: &'a Decoder, slots: usize, max_tokens: usize) -> Result<Self> {
        let config = &decoder.config;
        let (layers, groups) = (config.num_hidden_layers, config.num_key_value_heads);
        let shape = [layers, 2, slots as i64, groups, max_tokens as i64, config.head_dim];
        // Zeros: a masked key is still multiplied, so it must not be NaN.
        let store = Tensor::f_zeros(shape, decoder.runtime.options())
            .context("cannot allocate the sampler's cache; lower `sampler.memory_gb`")?;
        Ok(Self { decoder, store, held: vec![Vec::new(); slots] })
    }

    pub(crate) fn len(&self, slot: usize) -> usize {
        self.held[slot].len()
    }

    /// Makes `slot` hold as long a start of `ids` as any slot does.
    pub(crate) fn adopt(&mut self, slot: usize, ids: &[u32]) {
        let own = common_prefix(&self.held[slot], ids);
        self.held[slot].truncate(own);
        let lengths = self.held.iter().map(|held| common_prefix(held, ids));
        let best = lengths.enumerate().max_by_key(|&(_, length)| length);
        if let Some((source, length)) = best.filter(|&(_, length)| length > own) {
            let part = |slot: usize| {
                self.store.select(2, slot as i64).narrow(3, own as i64, (length - own) as i64)
            };
            // Through a copy, as libtorch cannot tell that two views of one buffer are apart.
            part(slot).copy_(&part(source).copy());
            self.held[slot].extend(&ids[own..length]);
        }
    }

    /// Runs the spans, which must be in slot order, as one batch. Returns `[T, hidden]`.
    pub(crate) fn extend(&mut self, spans: &[Span], lora: Option<&[Vec<LowRank>]>) -> Tensor {
        let decoder = self.decoder;
        let range = |span: &Span| self.len(span.slot)..self.len(span.slot) + span.ids.len();
        let slots = decoder.runtime.indices(spans.iter().flat_map(|s| range(s).map(|_| s.slot)));
        let positions = decoder.runtime.indices(spans.iter().flat_map(range));
        let rope = decoder.rope(spans.iter().flat_map(range));
        for span in spans {
            self.held[span.slot].extend(span.ids);
        }
        let together =
            |a: &Span, b: &Span| a.ids.len().max(b.ids.len()) == 1 && a.slot + 1 == b.slot;
        let calls: Vec<Call> = spans.chunk_by(together).map(|spans| self.call(spans)).collect();

        let mut x = decoder.embed(spans.iter().flat_map(|span| span.ids).copied());
        for (index, layer) in decoder.layers.iter().enumerate() {
            let store = self.store.get(index as i64);
            let mut store = KeysValues { keys: store.get(0), values: store.get(1) };
            let attend = |queries: &Tensor, own: &KeysValues| {
                let places = [Some(&slots), None, Some(&positions)];
                let _ = store.keys.index_put_(&places, &own.keys, false);
                let _ = store.values.index_put_(&places, &own.values, false);
                let counts: Vec<i64> = calls.iter().map(|call| call.slots * call.queries).collect();
                let parts = calls.iter().zip(queries.split_with_sizes(counts, 0));
                Tensor::cat(&parts.map(|(call, q)| call.attend(&q, &store)).collect::<Vec<_>>(), 0)
            };
            x = decoder.block(layer, lora.map(|lora| &lora[index][..]), &x, &rope, attend).0;
        }
        x
    }

    fn call(&self, spans: &[Span]) -> Call {
        let Decoder { config, runtime, .. } = self.decoder;
        let lengths = || spans.iter().map(|span| self.len(span.slot));
        let (slots, queries) = (spans.len() as i64, spans[0].ids.len() as i64);
        let keys = lengths().max().unwrap_or(0) as i64;
        let shared_heads = config.num_attention_heads / config.num_key_value_heads;
        let mask = if queries == 1 {
            let places = Tensor::arange(keys, (Kind::Int64, runtime.device));
            let beyond = places.ge_tensor(&runtime.indices(lengths()).view([-1, 1, 1, 1]));
            beyond.to_kind(runtime.kind).masked_fill(&beyond, f64::NEG_INFINITY)
        } else {
            future_mask(queries, keys, runtime.options()).repeat([1, 1, shared_heads, 1])
        };
        Call { first_slot: spans[0].slot as i64, slots, queries, mask }
    }
}

impl Call {
    /// `[slots * queries, H, D]` to the same.
    fn attend(&self, queries: &Tensor, store: &KeysValues) -> Tensor {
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
}

pub(crate) fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
