//! Calls libtorch's fused attention operators directly. They take grouped keys without repeating
//! them, and return the log-sum-exp that merging and the backward pass need.
//!
//! cuDNN builds a plan for each new sequence length, so its inputs are padded to a few lengths.

use tch::{Kind, Tensor};

use super::call::{Attention, Call};
use crate::libtorch::{Argument, call, options_of};

/// The number of padded lengths from one power of two to the next. With 8, padding adds less than
/// an eighth to a sequence.
const LENGTHS_PER_DOUBLING: i64 = 8;

/// A fused attention kernel, and whether its inputs are padded.
#[derive(Clone, Copy)]
pub(super) struct Operator {
    kernel: Kernel,
    is_padded: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kernel {
    CpuFlash,
    Flash,
    Cudnn,
}

impl Operator {
    pub(super) fn new(is_gpu: bool, is_padded: bool) -> Self {
        let kernel = if !is_gpu {
            Kernel::CpuFlash
        } else if is_padded {
            Kernel::Cudnn
        } else {
            Kernel::Flash
        };
        Self { kernel, is_padded }
    }

    pub(super) fn forward(self, call: Call) -> Attention {
        let Call { queries, keys, values, is_causal } = call;
        let [q, k, v] = &self.to_batch([queries, keys, values]);
        let dropout = 0.0;

        let [output, log_sums] = match self.kernel {
            Kernel::CpuFlash => {
                let name = c"aten::_scaled_dot_product_flash_attention_for_cpu";
                call!(name, q, k, v, dropout, is_causal)
            }
            Kernel::Flash => {
                let name = c"aten::_scaled_dot_product_flash_attention";
                call!(name, q, k, v, dropout, is_causal)
            }
            Kernel::Cudnn => {
                let name = c"aten::_scaled_dot_product_cudnn_attention";
                let bias = Argument::None;
                let compute_log_sums = true;
                call!(name, q, k, v, bias, compute_log_sums, dropout, is_causal)
            }
        };

        // cuDNN's log-sums have a fourth dimension of size 1.
        let log_sums = log_sums.flatten(2, -1); // [1, H, T]
        Attention { output: from_batch(&output, queries), log_sums: from_batch(&log_sums, queries) }
    }

    /// Returns the gradients of the queries, the keys and the values.
    pub(super) fn backward(
        self,
        call: Call,
        forward: &Attention,
        grad_out: &Tensor,
    ) -> [Tensor; 3] {
        let Call { queries, keys, values, is_causal } = call;
        let [grad, q, k, v, out] =
            &self.to_batch([grad_out, queries, keys, values, &forward.output]);
        let [log_sums] = &self.to_batch([&forward.log_sums]).map(|x| x.contiguous());

        // An undefined tensor stands for the bias and the cumulative lengths, which are not used.
        let absent = &Tensor::new();
        let q_length = q.size()[2];
        let k_length = k.size()[2];
        let dropout = 0.0;
        // Without dropout the random generator's state is never read, so it stays uninitialised.
        let rng_state = |shape: &[i64]| Tensor::empty(shape, (Kind::Int64, q.device()));

        #[rustfmt::skip]
        let [grad_q, grad_k, grad_v] = match self.kernel {
            Kernel::CpuFlash => call!(
                c"aten::_scaled_dot_product_flash_attention_for_cpu_backward",
                grad, q, k, v, out, log_sums, dropout, is_causal,
            ),
            Kernel::Flash => call!(
                c"aten::_scaled_dot_product_flash_attention_backward",
                grad, q, k, v, out, log_sums, absent, absent, q_length, k_length, dropout,
                is_causal, &rng_state(&[2]), &rng_state(&[]),
            ),
            Kernel::Cudnn => call!(
                c"aten::_scaled_dot_product_cudnn_attention_backward",
                grad, q, k, v, out, &log_sums.unsqueeze(3), &rng_state(&[]), &rng_state(&[]),
                absent, absent, absent, q_length, k_length, dropout, is_causal,
            ),
        };
        [from_batch(&grad_q, queries), from_batch(&grad_k, keys), from_batch(&grad_v, values)]
    }

    /// Reshapes tensors of one dtype from `[T, heads, ..]` to `[1, heads, T, ..]`, and pads `T` if
    /// the operator needs that. Padding comes last, so under a causal mask no real token sees it.
    /// The padding's own gradient is zero, so it adds nothing to the gradients of real tokens.
    fn to_batch<const N: usize>(self, tensors: [&Tensor; N]) -> [Tensor; N] {
        let zero = self.is_padded.then(|| Tensor::zeros([], options_of(tensors[0])));
        tensors.map(|x| {
            let padded = zero.as_ref().map(|zero| pad_tokens(x, zero));
            padded.as_ref().unwrap_or(x).unsqueeze(0).transpose(1, 2)
        })
    }
}

/// Appends rows of zeros up to [`padded_length`]. `cat` takes one kernel launch, whereas
/// `constant_pad_nd` would fill the whole result and then copy into it.
fn pad_tokens(x: &Tensor, zero: &Tensor) -> Tensor {
    let mut padding_shape = x.size();
    let tokens = padding_shape[0];
    padding_shape[0] = padded_length(tokens) - tokens;
    Tensor::cat(&[x, &zero.expand(padding_shape, false)], 0)
}

/// The inverse of [`Operator::to_batch`]: `[1, heads, padded T, ..]` to `[T, heads, ..]`, where `T`
/// is the length of `unpadded`.
fn from_batch(x: &Tensor, unpadded: &Tensor) -> Tensor {
    x.squeeze_dim(0).transpose(0, 1).narrow(0, 0, unpadded.size()[0])
}

/// Rounds a length up to the next of the lengths that cuDNN is given.
fn padded_length(length: i64) -> i64 {
    let power_of_two = 1 << length.ilog2();
    let step = (power_of_two / LENGTHS_PER_DOUBLING).max(1);
    (length + step - 1) / step * step
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn all_lengths_up_to_131072_need_57_plans_and_under_an_eighth_of_padding() {
        let mut padded_lengths = BTreeSet::new();
        for length in 1024..=131_072 {
            let padded = padded_length(length);
            assert!((length..length + length / 8).contains(&padded));
            padded_lengths.insert(padded);
        }
        assert_eq!(padded_lengths.len(), 7 * 8 + 1);
    }
}
