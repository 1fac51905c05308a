//! An adapter in the form that the native backend computes with.
//!
//! The projections of a group, such as `q_proj`, `k_proj` and `v_proj`, are called its parts. Their
//! `A`s are stacked and their `B`s are laid along a diagonal, so the whole group's update takes two
//! matmuls: `x @ down.T @ up.T`.

use arc_ops::{LoraMatrices, add_scaled};
use tch::Tensor;

use crate::adapter::Adapter;
use crate::projections::ProjectionGroup;

/// The LoRA update of one group of projections in one layer, in the model's dtype.
pub(crate) struct LowRank {
    /// The `A`s stacked: `[parts * rank, inputs]`.
    pub(crate) down: Tensor,
    /// The scaled `B`s along a diagonal: `[outputs, parts * rank]`.
    pub(crate) up: Tensor,
    /// The number of outputs of each part.
    pub(crate) outputs: Vec<i64>,
    /// The rank of each part. It is 0 for a part that the adapter is not on.
    pub(crate) ranks: Vec<i64>,
    /// `alpha / rank`, which `up` already includes.
    pub(crate) scale: f64,
}

impl LowRank {
    /// The adapter's updates by layer, and then by group of projections.
    pub(crate) fn from_adapter(adapter: &Adapter) -> Vec<Vec<Self>> {
        let config = &adapter.config;
        let values_by_group =
            by_layer(adapter, adapter.values()).split_with_sizes(group_sizes(adapter), 1);

        let mut layers: Vec<Vec<Self>> =
            (0..config.num_hidden_layers).map(|_| Vec::new()).collect();
        for (values, group) in values_by_group.iter().zip(config.projection_groups()) {
            let updates = Self::in_every_layer(adapter, values, &group);
            for (layer, update) in layers.iter_mut().zip(updates) {
                layer.push(update);
            }
        }
        layers
    }

    /// One group's update in each layer, from `values`: `[layers, the group's values]`. All layers
    /// are converted together, which takes a few kernel launches in all and not a few per layer.
    fn in_every_layer(adapter: &Adapter, values: &Tensor, group: &ProjectionGroup) -> Vec<Self> {
        let outputs: Vec<i64> = group.parts.iter().map(|part| part.outputs).collect();
        let ranks: Vec<i64> = group.parts.iter().map(|part| rank_of(adapter, part.name)).collect();
        let scale = adapter.scale();
        let matrices = GroupMatrices::view(values, group.inputs, &outputs, &ranks);

        let layers = adapter.config.num_hidden_layers;
        let up_shape = [layers, group.outputs(), ranks.iter().sum()];
        let up = Tensor::zeros(up_shape, adapter.runtime.options());
        for (mut block, b) in diagonal_blocks(&up, &outputs, &ranks).into_iter().zip(matrices.b) {
            block.copy_(&(b * scale));
        }
        let down = matrices.stacked_a.to_kind(adapter.runtime.kind);

        let update_of_layer = |layer| Self {
            down: down.get(layer),
            up: up.get(layer),
            outputs: outputs.clone(),
            ranks: ranks.clone(),
            scale,
        };
        (0..layers).map(update_of_layer).collect()
    }

    /// The two matrices, unless the adapter is on no part of the group.
    pub(crate) fn matrices(&self) -> Option<LoraMatrices<'_>> {
        let is_adapted = self.ranks.iter().any(|&rank| rank > 0);
        is_adapted.then_some(LoraMatrices { down: &self.down, up: &self.up })
    }

    /// Applies the `A`s: `[T, inputs]` to `[T, parts * rank]`.
    pub(crate) fn project(&self, x: &Tensor) -> Tensor {
        x.mm(&self.down.tr())
    }

    /// Takes a gradient back through the `B`s: `[T, outputs]` to `[T, parts * rank]`.
    pub(crate) fn project_gradient(&self, grad_out: &Tensor) -> Tensor {
        grad_out.mm(&self.up)
    }

    /// The frozen `matrix` with this update merged in, rounded once.
    pub(crate) fn added_to(&self, matrix: &Tensor) -> Tensor {
        matrix.addmm(&self.up, &self.down)
    }

    /// Adds the gradient of the `A`s and `B`s to `gradient`, which is laid out as the group's
    /// values. `low` is [`LowRank::project`] of the input `x`, and `grad_low` is
    /// [`LowRank::project_gradient`] of `grad_out`.
    pub(crate) fn add_gradient(
        &self,
        gradient: &Tensor,
        x: &Tensor,
        low: &Tensor,
        grad_out: &Tensor,
        grad_low: &Tensor,
    ) {
        let inputs = self.down.size()[1];
        let mut sums = GroupMatrices::view(gradient, inputs, &self.outputs, &self.ranks);
        sums.stacked_a += grad_low.tr().mm(x);

        // Of the gradient of `up`, only the blocks on the diagonal belong to parameters.
        let grad_bs = diagonal_blocks(&grad_out.tr().mm(low), &self.outputs, &self.ranks);
        for (mut sum, grad_b) in sums.b.into_iter().zip(grad_bs) {
            add_scaled(&mut sum, &grad_b, self.scale);
        }
    }
}

/// One group's part of an adapter's values, or of their gradient, viewed as matrices.
struct GroupMatrices {
    /// `[.., parts * rank, inputs]`
    stacked_a: Tensor,
    /// `[.., outputs, rank]` for each part.
    b: Vec<Tensor>,
}

impl GroupMatrices {
    /// The values lie along the last dimension of `flat`. A dimension for the layers may come
    /// first.
    fn view(flat: &Tensor, inputs: i64, outputs: &[i64], ranks: &[i64]) -> Self {
        let mut start = 0;
        let mut next_matrix = |rows: i64, columns: i64| {
            let matrix = flat.narrow(-1, start, rows * columns).unflatten(-1, [rows, columns]);
            start += rows * columns;
            matrix
        };

        let stacked_a = next_matrix(ranks.iter().sum(), inputs);
        let b = outputs.iter().zip(ranks).map(|(&rows, &rank)| next_matrix(rows, rank)).collect();
        Self { stacked_a, b }
    }
}

/// Views of the blocks on the diagonal of `[.., outputs, parts * rank]`, one for each part.
fn diagonal_blocks(matrix: &Tensor, outputs: &[i64], ranks: &[i64]) -> Vec<Tensor> {
    let mut blocks = Vec::new();
    for (part, rows) in matrix.split_with_sizes(outputs, -2).into_iter().enumerate() {
        blocks.push(rows.split_with_sizes(ranks, -1).swap_remove(part));
    }
    blocks
}

/// One layer's part of `flat`, as a flat view for each group of projections. `flat` is the
/// adapter's values, or a gradient with the same layout.
pub(super) fn layer_values_by_group(adapter: &Adapter, flat: &Tensor, layer: usize) -> Vec<Tensor> {
    by_layer(adapter, flat).get(layer as i64).split_with_sizes(group_sizes(adapter), 0)
}

/// Views `flat` as `[layers, values of a layer]`.
fn by_layer(adapter: &Adapter, flat: &Tensor) -> Tensor {
    flat.view([adapter.config.num_hidden_layers, -1])
}

/// How many of a layer's values belong to each group of projections.
fn group_sizes(adapter: &Adapter) -> [i64; 4] {
    adapter.config.projection_groups().map(|ProjectionGroup { inputs, parts }| {
        parts.iter().map(|part| rank_of(adapter, part.name) * (inputs + part.outputs)).sum()
    })
}

fn rank_of(adapter: &Adapter, projection: &str) -> i64 {
    if adapter.config.is_target(projection) { adapter.settings.rank.into() } else { 0 }
}
