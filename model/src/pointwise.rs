//! The passes between a block's products, each with its gradient.

use tch::{Tensor, with_grad};

use crate::decoder::Decoder;
use crate::slices::{filled, numbers};

impl Decoder {
    pub(crate) fn norm(&self, x: &Tensor, weight: &Tensor) -> Tensor {
        let epsilon = self.config.rms_norm_eps;
        match self.runtime.kernels_for(weight.size()[0]) {
            Some(kernels) => filled(&x.size(), |out| {
                kernels.norm(numbers(&x.contiguous()), numbers(weight), epsilon as f32, out);
            }),
            None => x.rms_norm(weight.size(), Some(weight), epsilon),
        }
    }

    pub(crate) fn norm_gradient(&self, x: &Tensor, weight: &Tensor, upstream: &Tensor) -> Tensor {
        let Some(kernels) = self.runtime.kernels_for(weight.size()[0]) else {
            let x = leaf(x);
            return pull_back(&with_grad(|| self.norm(&x, weight)), upstream, &[x]).swap_remove(0);
        };
        let (x, upstream, epsilon) =
            (x.contiguous(), upstream.contiguous(), self.config.rms_norm_eps as f32);
        filled(&x.size(), |out| {
            kernels.norm_gradient(numbers(&x), numbers(weight), epsilon, numbers(&upstream), out);
        })
    }

    /// `[T, 2 * inner]` to `[T, inner]`.
    pub(crate) fn gate(&self, gate_up: &Tensor) -> Tensor {
        let inner = self.config.intermediate_size;
        match self.runtime.kernels_for(inner) {
            Some(kernels) => filled(&[gate_up.size()[0], inner], |out| {
                kernels.gate(numbers(gate_up), inner as usize, out);
            }),
            None => gate_up.narrow(1, 0, inner).silu().g_mul_(&gate_up.narrow(1, inner, inner)),
        }
    }

    pub(crate) fn gate_gradient(&self, gate_up: &Tensor, upstream: &Tensor) -> Tensor {
        let inner = self.config.intermediate_size;
        if let Some(kernels) = self.runtime.kernels_for(inner) {
            return filled(&gate_up.size(), |out| {
                kernels.gate_gradient(numbers(gate_up), inner as usize, numbers(upstream), out);
            });
        }
        let gradient = gate_up.empty_like();
        let (halves, of_halves) = (gate_up.chunk(2, 1), gradient.chunk(2, 1));
        let _ = halves[0].silu_backward_grad_input(&of_halves[0], &(upstream * &halves[1]));
        let _ = halves[0].silu().mul_out(&of_halves[1], upstream);
        gradient
    }
}

/// The start of a graph.
pub(crate) fn leaf(tensor: &Tensor) -> Tensor {
    tensor.detach().set_requires_grad(true)
}

/// The gradients of the leaves, from that of `output`.
pub(crate) fn pull_back(output: &Tensor, upstream: &Tensor, leaves: &[Tensor]) -> Vec<Tensor> {
    Tensor::run_backward(&[with_grad(|| output * upstream)], leaves, false, false)
}
