//! Views of CPU tensors as the slices that [`crate::kernels`] takes. A tensor must be contiguous,
//! on the CPU and of the expected dtype, or the view panics.

use tch::{Device, Kind, Tensor};

use crate::kernels::Bf16;

/// The elements of a bf16 tensor. Nothing may write to the tensor while the slice is borrowed.
pub(super) fn bf16_slice(tensor: &Tensor) -> &[Bf16] {
    assert_contiguous_on_cpu(tensor, Kind::BFloat16);
    // SAFETY: the tensor holds `numel` contiguous elements for as long as it lives. One thread owns
    // the model, and that thread is inside the kernel while the slice is read.
    unsafe { std::slice::from_raw_parts(tensor.data_ptr().cast(), tensor.numel()) }
}

/// The elements of a bf16 tensor that shares its storage with no other tensor.
pub(super) fn bf16_slice_mut(tensor: &mut Tensor) -> &mut [Bf16] {
    let count = bf16_slice(tensor).len();
    // SAFETY: as in `bf16_slice`, and this borrow is the only access to the elements.
    unsafe { std::slice::from_raw_parts_mut(tensor.data_ptr().cast(), count) }
}

/// A new, uninitialised bf16 tensor.
pub(super) fn empty_bf16(shape: &[i64]) -> Tensor {
    Tensor::empty(shape, (Kind::BFloat16, Device::Cpu))
}

/// A new bf16 tensor. `fill` must set every element.
pub(super) fn new_bf16(shape: &[i64], fill: impl FnOnce(&mut [Bf16])) -> Tensor {
    let mut tensor = empty_bf16(shape);
    fill(bf16_slice_mut(&mut tensor));
    tensor
}

/// The elements of an fp32 tensor. Nothing may write to the tensor while the slice is borrowed.
pub(super) fn f32_slice(tensor: &Tensor) -> &[f32] {
    assert_contiguous_on_cpu(tensor, Kind::Float);
    // SAFETY: as in `bf16_slice`.
    unsafe { std::slice::from_raw_parts(tensor.data_ptr().cast(), tensor.numel()) }
}

/// A new fp32 tensor. `fill` must set every element.
pub(super) fn new_f32(shape: &[i64], fill: impl FnOnce(&mut [f32])) -> Tensor {
    let tensor = Tensor::empty(shape, (Kind::Float, Device::Cpu));
    // SAFETY: the tensor holds `numel` contiguous elements, and nothing else refers to it yet.
    fill(unsafe { std::slice::from_raw_parts_mut(tensor.data_ptr().cast(), tensor.numel()) });
    tensor
}

fn assert_contiguous_on_cpu(tensor: &Tensor, kind: Kind) {
    assert!(tensor.is_contiguous() && tensor.kind() == kind && tensor.device() == Device::Cpu);
}
