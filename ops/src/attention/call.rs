//! What the fused and the unfused operators both take and return.

use std::borrow::Borrow;

use tch::{Device, Kind, Tensor};

/// One call: `[T, H, D]` queries over `[K, G, D]` keys and values. If it is causal, `T` is `K`.
#[derive(Clone, Copy)]
pub(super) struct Call<'a> {
    pub(super) queries: &'a Tensor,
    pub(super) keys: &'a Tensor,
    pub(super) values: &'a Tensor,
    pub(super) is_causal: bool,
}

/// The result of attention, which is all that its gradient needs beside its inputs.
pub struct Attention {
    /// `[T, H, D]`
    pub output: Tensor,
    /// The softmax's log-denominators, fp32 `[T, H]`.
    pub log_sums: Tensor,
}

/// Each sequence's rows of every tensor.
pub(crate) fn by_sequence<const N: usize>(
    tensors: [&Tensor; N],
    lengths: &[i64],
) -> impl Iterator<Item = [Tensor; N]> {
    let mut parts = tensors.map(|tensor| tensor.split_with_sizes(lengths, 0).into_iter());
    lengths.iter().map(move |_| parts.each_mut().map(|part| part.next().expect("one for each")))
}

/// The inverse of [`by_sequence`]. The results are contiguous, and a single one is not copied.
pub(crate) fn joined<const N: usize>(
    sequences: impl IntoIterator<Item = [impl Borrow<Tensor>; N]>,
) -> [Tensor; N] {
    let sequences: Vec<_> = sequences.into_iter().collect();
    std::array::from_fn(|index| match &sequences[..] {
        [single] => single[index].borrow().contiguous(),
        _ => Tensor::cat(&sequences.iter().map(|each| each[index].borrow()).collect::<Vec<_>>(), 0),
    })
}

/// `[queries, keys]`: minus infinity where a key comes after its query, and zero elsewhere. The
/// queries are the last of the keys.
pub(super) fn future_mask(queries: i64, keys: i64, options: (Kind, Device)) -> Tensor {
    Tensor::full([queries, keys], f64::NEG_INFINITY, options).triu(keys - queries + 1)
}
