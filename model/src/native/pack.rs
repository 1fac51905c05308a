//! Packed sequences, which lie end to end without padding, and their forward pass without
//! gradients.

use arc_ops::{Angles, KeysValues, Sequences};
use tch::Tensor;

use super::block::Hidden;
use super::layers::NativeModel;
use super::low_rank::LowRank;
use crate::adapter::Adapter;
use crate::backbone::{Context, Row};

/// What every layer needs to know about a pack of sequences.
pub(crate) struct Pack {
    /// The number of tokens in each sequence.
    pub(crate) lengths: Vec<i64>,
    /// RoPE's angles for each token.
    pub(crate) angles: Angles,
}

impl Pack {
    /// The input of one layer's attention.
    pub(crate) fn sequences<'a>(
        &'a self,
        queries: &'a Tensor,
        own: &'a KeysValues,
        prefix: Option<&'a KeysValues>,
    ) -> Sequences<'a> {
        Sequences { queries, own, lengths: &self.lengths, prefix }
    }
}

impl NativeModel {
    /// Packs rows that each continue a prefix of `prefix_tokens` tokens, and embeds their tokens.
    pub(crate) fn pack(&self, rows: &[Row], prefix_tokens: usize) -> (Pack, Hidden) {
        let lengths = rows.iter().map(|row| row.ids.len() as i64).collect();
        let positions = rows.iter().flat_map(|row| prefix_tokens..prefix_tokens + row.ids.len());
        let angles = self.angles(positions);

        let ids = rows.iter().flat_map(|row| row.ids).copied();
        (Pack { lengths, angles }, Hidden::new(self.embeddings(ids)))
    }

    /// For each of the rows' targets, the index in the pack of the token that predicts it: `[N]`.
    pub(super) fn predicting_indices(&self, rows: &[Row]) -> Tensor {
        let mut indices = Vec::new();
        let mut row_start = 0;
        for row in rows {
            indices.extend(row.predicting_indices(row_start));
            row_start += row.ids.len();
        }
        self.runtime.indices(indices)
    }

    /// Runs the rows through all layers, without gradients. Each layer's keys and values are handed
    /// to `take_keys_values` once attention has used them.
    pub(super) fn infer(
        &self,
        adapter: Option<&Adapter>,
        context: &Context,
        rows: &[Row],
        mut take_keys_values: impl FnMut(KeysValues),
    ) -> Hidden {
        let lora = adapter.map(LowRank::from_adapter).unwrap_or_default();
        let (pack, mut hidden) = self.pack(rows, context.ids.len());

        for layer in 0..self.layers.len() {
            hidden = self.block(layer, &lora, &pack.angles).infer(hidden, |queries, own| {
                let sequences = pack.sequences(queries, &own, context.keys_values.get(layer));
                let attended = self.runtime.ops().attention(sequences).output;
                take_keys_values(own);
                attended
            });
        }
        hidden
    }
}
