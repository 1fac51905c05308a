//! libtorch's fused attention operators, which take grouped keys as they are and return log-sums.

use tch::{Kind, Tensor};

use super::call::{Attention, Call};
use crate::libtorch::{Argument, call, options_of};

/// Padded lengths from one power of two to the next. Padding adds less than an eighth.
const LENGTHS_PER_DOUBLING: i64 = 8;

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
        let on_gpu = if is_padded { Kernel::Cudnn } else { Kernel::Flash };
        Self { kernel: if is_gpu { on_gpu } else { Kernel::CpuFlash }, is_padded }
    }

    pub(super) fn forward(self, call: Call) -> Attention {
        let Call { queries, keys, values, is_causal } = call;
        let [q, k, v] = &self.batched([queries, keys, values]);
        let [output, log_sums] = match self.kernel {
            Kernel::CpuFlash => {
                call!(c"aten::_scaled_dot_product_flash_attention_for_cpu", q, k, v, 0.0, is_causal)
            }
            Kernel::Flash => {
                call!(c"aten::_scaled_dot_product_flash_attention", q, k, v, 0.0, is_causal)
            }
            Kernel::Cudnn => {
                let name = c"aten::_scaled_dot_product_cudnn_attention";
                call!(name, q, k, v, Argument::None, true, 0.0, is_causal)
            }
        };
        let log_sums = log_sums.flatten(2, -1);
        Attention { output: unbatched(&output, queries), log_sums: unbatched(&log_sums, queries) }
    }

    pub(super) fn backward(
        self,
        call: Call,
        forward: &Attention,
        grad_out: &Tensor,
    ) -> [Tensor; 3] {
        let Call { queries, keys, values, is_causal } = call;
        let [grad, q, k, v, out] =
            &self.batched([grad_out, queries, keys, values, &forward.output]);
        let [log_sums] = &self.batched([&forward.log_sums]).map(|x| x.contiguous());
        let (absent, rows, columns) = (&Tensor::new(), q.size()[2], k.size()[2]);
        // Without dropout, the generator's state is not read.
        let seed = |shape: &[i64]| Tensor::empty(shape, (Kind::Int64, q.device()));
        #[rustfmt::skip]
        let [grad_q, grad_k, grad_v] = match self.kernel {
            Kernel::CpuFlash => call!(
                c"aten::_scaled_dot_product_flash_attention_for_cpu_backward",
                grad, q, k, v, out, log_sums, 0.0, is_causal,
            ),
            Kernel::Flash => call!(
                c"aten::_scaled_dot_product_flash_attention_backward",
                grad, q, k, v, out, log_sums, absent, absent, rows, columns, 0.0, is_causal,
                &seed(&[2]), &seed(&[]),
            ),
            Kernel::Cudnn => call!(
                c"aten::_scaled_dot_product_cudnn_attention_backward",
                grad, q, k, v, out, &log_sums.unsqueeze(3), &seed(&[]), &seed(&[]),
                absent, absent, absent, rows, columns, 0.0, is_causal,
            ),
        };
        [unbatched(&grad_q, queries), unbatched(&grad_k, keys), unbatched(&grad_v, values)]
    }

    /// `[T, heads, ..]` to `[1, heads, T, ..]`, for tensors of one number type. No real token sees
    /// the padding, which comes last, and with a gradient of zero it adds nothing to theirs.
    fn batched<const N: usize>(self, tensors: [&Tensor; N]) -> [Tensor; N] {
        let zero = self.is_padded.then(|| Tensor::zeros([], options_of(tensors[0])));
        tensors.map(|x| {
            let padded = zero.as_ref().map(|zero| padded(x, zero));
            padded.as_ref().unwrap_or(x).unsqueeze(0).transpose(1, 2)
        })
    }
}

/// One launch, where `constant_pad_nd` would fill the whole result and then copy into it.
fn padded(x: &Tensor, zero: &Tensor) -> Tensor {
    let mut padding = x.size();
    padding[0] = padded_length(padding[0]) - padding[0];
    Tensor::cat(&[x, &zero.expand(padding, false)], 0)
}

fn unbatched(x: &Tensor, like: &Tensor) -> Tensor {
    x.squeeze_dim(0).transpose(0, 1).narrow(0, 0, like.size()[0])
}

fn padded_length(length: i64) -> i64 {
    let step = ((1 << length.ilog2()) / LENGTHS_PER_DOUBLING).max(1);
    (length + step - 1) / step * step
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn all_lengths_up_to_131072_need_57_plans_and_under_an_eighth_of_padding() {
        let lengths = 1024..=131_072;
        assert!(lengths.clone().all(|n| (n..n + n / 8).contains(&padded_length(n))));
        assert_eq!(lengths.map(padded_length).collect::<BTreeSet<_>>().len(), 7 * 8 + 1);
    }
}
