//! The sampler's context: a slot for each sequence, kept across its turns.

use anyhow::Result;
use arc_ops::{CacheShape, Growth, KvCache};

use crate::block::Hidden;
use crate::decoder::Decoder;
use crate::low_rank::LowRank;

pub(crate) struct Cache {
    kv_cache: Box<dyn KvCache>,
    /// The ids whose keys and values each slot holds. They outlast the sequence that made them.
    held: Vec<Vec<u32>>,
}

pub(crate) struct Span<'a> {
    pub(crate) slot: usize,
    pub(crate) ids: &'a [u32],
}

impl Cache {
    pub(crate) fn new(decoder: &Decoder, slots: usize, max_tokens: usize) -> Result<Self> {
        let (config, options) = (&decoder.config, decoder.runtime.options());
        let (layers, heads) = (config.num_hidden_layers, config.heads());
        let shape = CacheShape { layers, heads, slots, max_tokens, options };
        let kv_cache = decoder.runtime.ops().kv_cache(shape)?;
        Ok(Self { kv_cache, held: vec![Vec::new(); slots] })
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
            self.kv_cache.share(slot, own, source, length);
            self.held[slot].extend(&ids[own..length]);
        }
    }

    /// Runs the spans, which must be in slot order, as one batch.
    pub(crate) fn extend(
        &mut self,
        decoder: &Decoder,
        lora: &[Vec<LowRank>],
        spans: &[Span],
    ) -> Hidden {
        let mut growths = Vec::new();
        for &Span { slot, ids } in spans {
            growths.push(Growth { slot, before: self.len(slot), tokens: ids.len() });
            self.held[slot].extend(ids);
        }
        self.kv_cache.begin_step(&growths);
        let angles = decoder.angles(growths.iter().flat_map(Growth::positions));
        let mut hidden = decoder.embed(spans.iter().flat_map(|span| span.ids).copied());
        for layer in 0..decoder.layers.len() {
            let block = decoder.block(layer, lora, &angles);
            hidden = block.infer(hidden, |queries, own| self.kv_cache.attend(layer, queries, &own));
        }
        hidden
    }
}

pub(crate) fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
