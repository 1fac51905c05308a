//! Sequences end to end without padding, and their log-probabilities without gradients.

use arc_ops::{Angles, KeysValues, Sequences};
use tch::Tensor;

use crate::adapter::Adapter;
use crate::block::Hidden;
use crate::decoder::Decoder;

/// One sequence, or what follows its prefix.
pub struct Row<'a> {
    pub ids: &'a [u32],
    /// The places in `ids` whose log-probabilities are wanted. The first token cannot be one.
    pub targets: Vec<usize>,
}

pub(crate) struct Pack {
    pub(crate) lengths: Vec<i64>,
    pub(crate) angles: Angles,
}

impl Pack {
    pub(crate) fn sequences<'a>(
        &'a self,
        queries: &'a Tensor,
        own: &'a KeysValues,
        prefix: Option<&'a KeysValues>,
    ) -> Sequences<'a> {
        Sequences { queries, own, lengths: &self.lengths, prefix }
    }
}

/// A prefix that needs no gradient.
#[derive(Default)]
pub struct Context {
    length: usize,
    shared: Vec<KeysValues>,
}

impl Decoder {
    /// The log-probabilities of the rows' targets, in order.
    pub fn logprobs(&self, adapter: Option<&Adapter>, rows: &[Row]) -> Tensor {
        self.logprobs_after(adapter, &Context::default(), rows)
    }

    /// Runs tokens that later rows will continue.
    pub fn context(&self, adapter: Option<&Adapter>, ids: &[u32]) -> Context {
        let mut shared = Vec::new();
        if !ids.is_empty() {
            let (rows, context) = ([Row { ids, targets: Vec::new() }], Context::default());
            let _ =
                self.run(adapter, &context, &rows, |own| shared.push(own.map(Tensor::contiguous)));
        }
        Context { length: ids.len(), shared }
    }

    /// As [`Decoder::logprobs`], for rows that each continue `context`.
    pub fn logprobs_after(
        &self,
        adapter: Option<&Adapter>,
        context: &Context,
        rows: &[Row],
    ) -> Tensor {
        let (places, targets) = self.targets(rows);
        let (_, normed) = self.final_states(self.run(adapter, context, rows, drop), &places);
        self.target_logprobs(&normed, &targets)
    }

    /// Also returns the embedded tokens.
    pub(crate) fn pack(&self, rows: &[Row], start: usize) -> (Pack, Hidden) {
        let lengths = rows.iter().map(|row| row.ids.len() as i64).collect();
        let angles = self.angles(rows.iter().flat_map(|row| start..start + row.ids.len()));
        (Pack { lengths, angles }, self.embed(rows.iter().flat_map(|row| row.ids).copied()))
    }

    /// The place in the pack that predicts each target, and the target's id.
    pub(crate) fn targets(&self, rows: &[Row]) -> (Tensor, Tensor) {
        let (mut places, mut ids, mut start) = (Vec::new(), Vec::new(), 0);
        for row in rows {
            assert!(!row.targets.contains(&0), "nothing predicts a row's first token");
            places.extend(row.targets.iter().map(|target| start + target - 1));
            ids.extend(row.targets.iter().map(|&target| row.ids[target]));
            start += row.ids.len();
        }
        (self.runtime.indices(places), self.runtime.indices(ids))
    }

    fn run(
        &self,
        adapter: Option<&Adapter>,
        context: &Context,
        rows: &[Row],
        mut keep: impl FnMut(KeysValues),
    ) -> Hidden {
        let lora = adapter.map(Adapter::arranged).unwrap_or_default();
        let (pack, mut hidden) = self.pack(rows, context.length);
        for layer in 0..self.layers.len() {
            hidden = self.block(layer, &lora, &pack.angles).infer(hidden, |queries, own| {
                let sequences = pack.sequences(queries, &own, context.shared.get(layer));
                let attended = self.runtime.ops().attention(sequences).output;
                keep(own);
                attended
            });
        }
        hidden
    }
}
