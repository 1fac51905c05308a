use tch::Tensor;

/// The update of one group of projections.
pub(crate) struct LowRank {
    /// The `A`s stacked: `[parts * rank, inputs]`.
    pub(crate) down: Tensor,
    /// The scaled `B`s along a diagonal: `[outputs, parts * rank]`.
    pub(crate) up: Tensor,
    /// The outputs of each part.
    pub(crate) parts: Vec<i64>,
    pub(crate) scale: f64,
}

impl LowRank {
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
        let rank = self.down.size()[0] / self.parts.len() as i64;
        let mut sums = sums.tensor_split_indices([self.down.numel() as i64], 0);
        sums[0] += grad_low.tr().mm(x).view(-1);
        // Of the whole product, only the blocks on the diagonal are parameters.
        let grad_up = grad_out.tr().mm(&(low * self.scale)).split_with_sizes(&self.parts, 0);
        let parts = sums[1].view([-1, rank]).split_with_sizes(&self.parts, 0);
        for ((mut sum, rows), part) in parts.into_iter().zip(grad_up).zip(0..) {
            sum += rows.narrow(1, part * rank, rank);
        }
    }
}
