//! What the sampler computes with. On a GPU that is the trainer's weights, with the adapter beside
//! them. A CPU may have a copy with the adapter merged in, which has a third of the products.

use tch::{Kind, Tensor};

use crate::adapter::Adapter;
use crate::head::Head;
use crate::linear::Linear;
use crate::native::layers::Native;
use crate::native::low_rank::LowRank;

/// The share of an update that merging must keep. Rounding to bf16 loses what is below half a
/// weight's last bit, and a young adapter is all below that.
const LEAST_KEPT: f64 = 0.98;
/// That share is measured on one row of this many.
const ROW_STEP: i64 = 16;

pub(super) struct Weights {
    pub(super) decoder: Native,
    pub(super) head: Head,
    /// By layer, and empty for one that is merged.
    pub(super) lora: Vec<Vec<LowRank>>,
}

impl Weights {
    pub(super) fn new(base: &Native, head: &Head, adapter: Option<&Adapter>, copy: bool) -> Self {
        let (mut decoder, ops) = (base.shallow_clone(), base.runtime.ops());
        let mut head = head.shallow_clone();
        let mut lora = adapter.map(LowRank::of).unwrap_or_default();
        if !copy {
            return Self { decoder, head, lora };
        }
        for (index, layer) in decoder.layers.iter_mut().enumerate() {
            let mut matrices: Vec<Tensor> =
                layer.linear.iter().map(|linear| linear.matrix(ops)).collect();
            if let Some(updates) = lora.get_mut(index)
                && matrices.iter().zip(&*updates).all(|(matrix, update)| survives(update, matrix))
            {
                for (matrix, update) in matrices.iter_mut().zip(updates.drain(..)) {
                    *matrix = update.added_to(matrix);
                }
            }
            layer.linear =
                matrices.into_iter().map(|matrix| Linear::for_few_rows(ops, matrix)).collect();
        }
        head.matrix = Linear::for_few_rows(ops, head.matrix.matrix(ops));
        Self { decoder, head, lora }
    }
}

/// Whether the change that merging makes to the matrix, projected on the update, is nearly all of it.
fn survives(update: &LowRank, matrix: &Tensor) -> bool {
    let rows = |all: &Tensor| all.slice(0, 0, None, ROW_STEP).to_kind(Kind::Float);
    let (before, wanted) = (rows(matrix), rows(&update.up).mm(&update.down.to_kind(Kind::Float)));
    let change = (&before + &wanted).to_kind(matrix.kind()) - before;
    let along = |x: &Tensor| (x * &wanted).sum(Kind::Double).double_value(&[]);
    along(&change) >= LEAST_KEPT * along(&wanted)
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
        assert!(is_merged(8.0 / 128.0, Kind::BFloat16) && is_merged(0.0, Kind::BFloat16));
        assert!(!is_merged(0.6 / 128.0, Kind::BFloat16) && is_merged(0.6 / 128.0, Kind::Float));
    }
}
