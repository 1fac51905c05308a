//! Sequences end to end without padding, and their forward pass without gradients.

use arc_ops::{Angles, KeysValues, Sequences};
use tch::Tensor;

use super::block::Hidden;
use super::layers::Native;
use super::low_rank::LowRank;
use crate::adapter::Adapter;
use crate::backbone::{Context, Row};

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

impl Native {
    /// Also returns the embedded tokens.
    pub(crate) fn pack(&self, rows: &[Row], start: usize) -> (Pack, Hidden) {
        let lengths = rows.iter().map(|row| row.ids.len() as i64).collect();
        let angles = self.angles(rows.iter().flat_map(|row| start..start + row.ids.len()));
        (Pack { lengths, angles }, self.embed(rows.iter().flat_map(|row| row.ids).copied()))
    }

    /// The place in the pack that predicts each target.
    pub(super) fn places(&self, rows: &[Row]) -> Tensor {
        let (mut places, mut start) = (Vec::new(), 0);
        for row in rows {
            places.extend(row.places(start));
            start += row.ids.len();
        }
        self.runtime.indices(places)
    }

    pub(super) fn run(
        &self,
        adapter: Option<&Adapter>,
        context: &Context,
        rows: &[Row],
        mut keep: impl FnMut(KeysValues),
    ) -> Hidden {
        let lora = adapter.map(LowRank::of).unwrap_or_default();
        let (pack, mut hidden) = self.pack(rows, context.ids.len());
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
