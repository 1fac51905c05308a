//! The weights that the native sampler computes with. On a GPU they are the trainer's weights, with
//! the adapter beside them. A CPU may have a copy with the adapter merged in, which needs a third
//! as many matmuls.

use tch::{Kind, Tensor};

use crate::adapter::Adapter;
use crate::head::Head;
use crate::linear::Linear;
use crate::native::layers::NativeModel;
use crate::native::low_rank::LowRank;

/// The share of an update that must survive rounding for the update to be merged. Rounding to bf16
/// loses a change below half of a weight's last bit, and early in training every change is that
/// small.
const MIN_SURVIVING_SHARE: f64 = 0.98;
/// The surviving share is measured on one row in this many.
const ROW_STRIDE: i64 = 16;

pub(super) struct SamplerWeights {
    pub(super) model: NativeModel,
    pub(super) head: Head,
    /// The updates by layer. A layer's list is empty if its updates are merged into `model`.
    pub(super) lora: Vec<Vec<LowRank>>,
}

impl SamplerWeights {
    /// Without `copy`, the result shares the tensors of `base` and `head`.
    pub(super) fn new(
        base: &NativeModel,
        head: &Head,
        adapter: Option<&Adapter>,
        copy: bool,
    ) -> Self {
        let mut weights = Self {
            model: base.shallow_clone(),
            head: head.shallow_clone(),
            lora: adapter.map(LowRank::from_adapter).unwrap_or_default(),
        };
        if copy {
            weights.merge_and_repack();
        }
        weights
    }

    /// Merges the updates of each layer in which they all survive rounding, and lays every matrix
    /// out for few rows.
    fn merge_and_repack(&mut self) {
        let ops = self.model.runtime.ops();

        for (index, layer) in self.model.layers.iter_mut().enumerate() {
            let mut matrices: Vec<Tensor> =
                layer.linear.iter().map(|linear| linear.matrix(ops)).collect();

            if let Some(updates) = self.lora.get_mut(index)
                && updates.iter().zip(&matrices).all(|(update, matrix)| survives(update, matrix))
            {
                for (matrix, update) in matrices.iter_mut().zip(updates.drain(..)) {
                    *matrix = update.added_to(matrix);
                }
            }
            layer.linear =
                matrices.into_iter().map(|matrix| Linear::for_few_rows(ops, matrix)).collect();
        }
        self.head.matrix = Linear::for_few_rows(ops, self.head.matrix.matrix(ops));
    }
}

/// Whether `update` survives being merged into `matrix` and rounded. The actual change of the
/// matrix, projected on the exact update, must be nearly the whole update.
fn survives(update: &LowRank, matrix: &Tensor) -> bool {
    let sampled_rows = |all: &Tensor| all.slice(0, 0, None, ROW_STRIDE).to_kind(Kind::Float);
    let before = sampled_rows(matrix);
    let wanted = sampled_rows(&update.up).mm(&update.down.to_kind(Kind::Float));
    let change = (&before + &wanted).to_kind(matrix.kind()) - before;

    let dot_wanted = |x: &Tensor| (x * &wanted).sum(Kind::Double).double_value(&[]);
    dot_wanted(&change) >= MIN_SURVIVING_SHARE * dot_wanted(&wanted)
}

#[cfg(test)]
mod tests {
    use tch::Device;

    use super::*;

    #[test]
    fn an_update_is_merged_only_if_rounding_leaves_it() {
        // Weights from 1 to 2, whose last bit in bf16 is 1/128, and updates spread up to `size`.
        let steps = |count: i64| Tensor::arange(count, (Kind::Float, Device::Cpu)) / count as f64;
        let is_merged = |size: f64, kind: Kind| {
            let matrix = (steps(64 * 500).view([64, 500]) + 1.0).to_kind(kind);
            let down = (steps(500).view([1, 500]) * size).to_kind(kind);
            let up = Tensor::ones([64, 1], (kind, Device::Cpu));
            survives(&LowRank { down, up, outputs: vec![64], ranks: vec![1], scale: 1.0 }, &matrix)
        };

        assert!(is_merged(8.0 / 128.0, Kind::BFloat16));
        assert!(is_merged(0.0, Kind::BFloat16));
        assert!(!is_merged(0.6 / 128.0, Kind::BFloat16));
        assert!(is_merged(0.6 / 128.0, Kind::Float));
    }
}
