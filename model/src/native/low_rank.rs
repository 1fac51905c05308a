use tch::Tensor;

use crate::adapter::Adapter;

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
    let sizes = adapter.config.projections().map(|(inputs, parts)| {
        parts.iter().map(|(name, outputs)| rank_of(adapter, name) * (inputs + outputs)).sum::<i64>()
    });
    flat.view([adapter.config.num_hidden_layers, -1]).get(layer as i64).split_with_sizes(sizes, 0)
}

fn rank_of(adapter: &Adapter, projection: &str) -> i64 {
    if adapter.config.is_target(projection) { adapter.settings.rank.into() } else { 0 }
}

/// Views of a product's values, or of their gradient: the stacked `A`s, and each `B`.
fn split(flat: &Tensor, inputs: i64, outputs: &[i64], ranks: &[i64]) -> (Tensor, Vec<Tensor>) {
    let stacked: i64 = ranks.iter().sum();
    let mut start = stacked * inputs;
    let up = |(&rows, &rank): (&i64, &i64)| {
        start += rows * rank;
        flat.narrow(0, start - rows * rank, rows * rank).view([rows, rank])
    };
    let ups = outputs.iter().zip(ranks).map(up).collect();
    (flat.narrow(0, 0, stacked * inputs).view([stacked, inputs]), ups)
}

impl LowRank {
    /// Each layer's updates in the model's number type.
    pub(crate) fn of(adapter: &Adapter) -> Vec<Vec<Self>> {
        let (config, scale) = (&adapter.config, adapter.scale());
        let layer = |layer| {
            let products = by_product(adapter, adapter.values(), layer).into_iter();
            let arranged = products.zip(config.projections()).map(|(values, (inputs, parts))| {
                let (outputs, ranks): (Vec<_>, Vec<_>) =
                    parts.iter().map(|(name, outputs)| (*outputs, rank_of(adapter, name))).unzip();
                let (down, ups) = split(&values, inputs, &outputs, &ranks);
                let [down, up] = [down, Tensor::block_diag(&ups) * scale]
                    .map(|matrix| matrix.to_kind(adapter.runtime.kind));
                Self { down, up, outputs, ranks, scale }
            });
            arranged.collect()
        };
        (0..config.num_hidden_layers as usize).map(layer).collect()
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
        let grad_up = grad_out.tr().mm(&(low * self.scale)).split_with_sizes(&self.outputs, 0);
        let mut start = 0;
        for ((mut sum, rows), &rank) in ups.into_iter().zip(grad_up).zip(&self.ranks) {
            sum += rows.narrow(1, start, rank);
            start += rank;
        }
    }
}
