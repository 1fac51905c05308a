use arc_ops::add_scaled;
use tch::Tensor;

use crate::adapter::Adapter;
use crate::config::Projection;

/// The update of one group of projections.
pub(crate) struct LowRank {
    /// The `A`s stacked: `[parts * rank, inputs]`.
    pub(crate) down: Tensor,
    /// The scaled `B`s along a diagonal: `[outputs, parts * rank]`.
    pub(crate) up: Tensor,
    /// The outputs of each part.
    pub(crate) outputs: Vec<i64>,
    /// The rank of each part, which is 0 for one that is no target.
    pub(crate) ranks: Vec<i64>,
    pub(crate) scale: f64,
}

/// One layer's values, or their gradient, as a flat view for each group of projections.
pub(super) fn by_product(adapter: &Adapter, flat: &Tensor, layer: usize) -> Vec<Tensor> {
    by_layer(adapter, flat).get(layer as i64).split_with_sizes(product_sizes(adapter), 0)
}

/// `[layers, values of a layer]`
fn by_layer(adapter: &Adapter, flat: &Tensor) -> Tensor {
    flat.view([adapter.config.num_hidden_layers, -1])
}

/// How many of a layer's values each group of projections has.
fn product_sizes(adapter: &Adapter) -> [i64; 4] {
    adapter.config.projections().map(|(inputs, parts)| {
        parts.iter().map(|(name, outputs)| rank_of(adapter, name) * (inputs + outputs)).sum()
    })
}

fn rank_of(adapter: &Adapter, projection: &str) -> i64 {
    if adapter.config.is_target(projection) { adapter.settings.rank.into() } else { 0 }
}

/// Views of a product's values, or of their gradient: the stacked `A`s, and each `B`. The values
/// lie along the last dimension, which may follow one for the layers.
fn split(flat: &Tensor, inputs: i64, outputs: &[i64], ranks: &[i64]) -> (Tensor, Vec<Tensor>) {
    let mut start = 0;
    let mut next_matrix = |rows: i64, columns: i64| {
        let matrix = flat.narrow(-1, start, rows * columns).unflatten(-1, [rows, columns]);
        start += rows * columns;
        matrix
    };
    let down = next_matrix(ranks.iter().sum(), inputs);
    let ups = outputs.iter().zip(ranks).map(|(&rows, &rank)| next_matrix(rows, rank)).collect();
    (down, ups)
}

/// Views of the blocks on the diagonal of `[.., outputs, parts * rank]`, one for each part.
fn diagonal_blocks(matrix: &Tensor, outputs: &[i64], ranks: &[i64]) -> Vec<Tensor> {
    let rows = matrix.split_with_sizes(outputs, -2).into_iter().enumerate();
    rows.map(|(part, rows)| rows.split_with_sizes(ranks, -1).swap_remove(part)).collect()
}

impl LowRank {
    /// Each layer's updates in the model's number type.
    pub(crate) fn of(adapter: &Adapter) -> Vec<Vec<Self>> {
        let config = &adapter.config;
        let values =
            by_layer(adapter, adapter.values()).split_with_sizes(product_sizes(adapter), 1);
        let mut layers = Vec::from_iter((0..config.num_hidden_layers).map(|_| Vec::new()));
        for (values, (inputs, parts)) in values.iter().zip(config.projections()) {
            let updates = Self::in_every_layer(adapter, values, inputs, &parts);
            layers.iter_mut().zip(updates).for_each(|(layer, update)| layer.push(update));
        }
        layers
    }

    /// One product's update in each layer, from `[layers, its values]`. All layers are converted
    /// together, which takes a few launches in place of a few for each layer.
    fn in_every_layer(
        adapter: &Adapter,
        values: &Tensor,
        inputs: i64,
        parts: &[Projection],
    ) -> Vec<Self> {
        let outputs: Vec<i64> = parts.iter().map(|(_, outputs)| *outputs).collect();
        let ranks: Vec<i64> = parts.iter().map(|(name, _)| rank_of(adapter, name)).collect();
        let scale = adapter.scale();
        let (down, ups) = split(values, inputs, &outputs, &ranks);

        let layers = adapter.config.num_hidden_layers;
        let shape = [layers, outputs.iter().sum(), ranks.iter().sum()];
        let up = Tensor::zeros(shape, adapter.runtime.options());
        for (mut block, values) in diagonal_blocks(&up, &outputs, &ranks).into_iter().zip(ups) {
            block.copy_(&(values * scale));
        }
        let down = down.to_kind(adapter.runtime.kind);

        let of_layer = |layer| Self {
            down: down.get(layer),
            up: up.get(layer),
            outputs: outputs.clone(),
            ranks: ranks.clone(),
            scale,
        };
        (0..layers).map(of_layer).collect()
    }

    /// `[T, inputs]` to `[T, parts * rank]`.
    pub(crate) fn project(&self, x: &Tensor) -> Tensor {
        x.mm(&self.down.tr())
    }

    /// The same for the gradient of the output.
    pub(crate) fn project_gradient(&self, grad_out: &Tensor) -> Tensor {
        grad_out.mm(&self.up)
    }

    /// The frozen matrix with this update in it, rounded once.
    pub(crate) fn added_to(&self, matrix: &Tensor) -> Tensor {
        matrix.addmm(&self.up, &self.down)
    }

    /// Adds the update's gradient to `sums`, which is laid out as its values. Each side comes with
    /// its projection.
    pub(crate) fn accumulate(
        &self,
        sums: &Tensor,
        [x, low]: [&Tensor; 2],
        [grad_out, grad_low]: [&Tensor; 2],
    ) {
        let (mut down, ups) = split(sums, self.down.size()[1], &self.outputs, &self.ranks);
        down += grad_low.tr().mm(x);
        // Of the whole product, only the blocks on the diagonal are parameters.
        let grad_ups = diagonal_blocks(&grad_out.tr().mm(low), &self.outputs, &self.ranks);
        for (mut sum, grad_up) in ups.into_iter().zip(grad_ups) {
            add_scaled(&mut sum, &grad_up, self.scale);
        }
    }
}
