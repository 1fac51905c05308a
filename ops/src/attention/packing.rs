//! Splits tensors of packed sequences along their first dimension, and packs them again.

use std::borrow::Borrow;

use tch::Tensor;

/// Yields, for each sequence, a view of its rows in each of the `N` tensors.
pub(crate) fn split_sequences<const N: usize>(
    tensors: [&Tensor; N],
    lengths: &[i64],
) -> impl Iterator<Item = [Tensor; N]> {
    let mut splits = tensors.map(|tensor| tensor.split_with_sizes(lengths, 0).into_iter());
    lengths.iter().map(move |_| {
        splits.each_mut().map(|split| split.next().expect("a split has a part for each length"))
    })
}

/// The inverse of [`split_sequences`]: result `i` concatenates tensor `i` of every part. The
/// results are contiguous. If there is only one part, its contiguous tensors are not copied.
pub(crate) fn concatenate<const N: usize>(
    parts: impl IntoIterator<Item = [impl Borrow<Tensor>; N]>,
) -> [Tensor; N] {
    let parts: Vec<_> = parts.into_iter().collect();
    std::array::from_fn(|index| {
        if let [only_part] = &parts[..] {
            return only_part[index].borrow().contiguous();
        }
        let tensors: Vec<&Tensor> = parts.iter().map(|part| part[index].borrow()).collect();
        Tensor::cat(&tensors, 0)
    })
}
