//! The inputs and the result of one attention call, which the fused and unfused backends share.

use tch::Tensor;

/// The inputs of one attention call.
#[derive(Clone, Copy)]
pub(super) struct Call<'a> {
    /// `[T, H, D]`
    pub(super) queries: &'a Tensor,
    /// `[K, G, D]`
    pub(super) keys: &'a Tensor,
    /// `[K, G, D]`
    pub(super) values: &'a Tensor,
    /// A causal call has `T == K`. In any other call, every query sees every key.
    pub(super) is_causal: bool,
}

/// The result of attention. The backward pass needs only this and the inputs.
pub struct Attention {
    /// `[T, H, D]`
    pub output: Tensor,
    /// fp32 `[T, H]`: the log-sum-exp of each query's scores, the log of the softmax's denominator.
    pub log_sums: Tensor,
}
