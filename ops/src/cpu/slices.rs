//! Tensors on a CPU as the slices that the kernels take.

use tch::{Device, Kind, Tensor};

use crate::kernels::Bf16;

/// The numbers of a contiguous bf16 tensor, which nothing may write to while they are borrowed.
pub(super) fn numbers(tensor: &Tensor) -> &[Bf16] {
    assert!(
        tensor.is_contiguous() && tensor.kind() == Kind::BFloat16 && tensor.device() == Device::Cpu
    );
    // SAFETY: that many numbers lie there, for as long as the tensor lives. One thread owns the
    // model, and it is in the kernel while the slice is read.
    unsafe { std::slice::from_raw_parts(tensor.data_ptr().cast(), tensor.numel()) }
}

/// The same, of a tensor that no other shares its numbers with.
pub(super) fn numbers_mut(tensor: &mut Tensor) -> &mut [Bf16] {
    let count = numbers(tensor).len();
    // SAFETY: as above, and the borrow is the only way to them.
    unsafe { std::slice::from_raw_parts_mut(tensor.data_ptr().cast(), count) }
}

pub(super) fn unfilled(shape: &[i64]) -> Tensor {
    Tensor::empty(shape, (Kind::BFloat16, Device::Cpu))
}

/// A new tensor, every number of which `fill` sets.
pub(super) fn filled(shape: &[i64], fill: impl FnOnce(&mut [Bf16])) -> Tensor {
    let mut tensor = unfilled(shape);
    fill(numbers_mut(&mut tensor));
    tensor
}

pub(super) fn floats(tensor: &Tensor) -> &[f32] {
    assert!(
        tensor.is_contiguous() && (tensor.kind(), tensor.device()) == (Kind::Float, Device::Cpu)
    );
    // SAFETY: as for `numbers`.
    unsafe { std::slice::from_raw_parts(tensor.data_ptr().cast(), tensor.numel()) }
}

pub(super) fn filled_with_floats(shape: &[i64], fill: impl FnOnce(&mut [f32])) -> Tensor {
    let tensor = Tensor::empty(shape, (Kind::Float, Device::Cpu));
    // SAFETY: that many numbers lie there, and nothing else has the tensor yet.
    fill(unsafe { std::slice::from_raw_parts_mut(tensor.data_ptr().cast(), tensor.numel()) });
    tensor
}
