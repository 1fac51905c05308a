//! Non-blocking copies from the host to a GPU.
//!
//! A copy from pageable memory may wait for all the work that is queued on the GPU, so these copies
//! go through pinned memory. libtorch caches pinned blocks, and reuses a block once its copy has
//! finished.

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use crate::libtorch::{Argument, call};

/// libtorch rounds a pinned allocation up to a power of two, and pinning is slow. Large tensors
/// are copied in pieces of this one size, which waste little and are reused.
pub const PINNED_PIECE_BYTES: usize = 64 << 20;

/// Copies a CPU tensor to `device`. If `device` is the CPU, the result shares the tensor's storage.
pub fn upload(host: &Tensor, device: Device) -> Tensor {
    pin_if_needed(host, device).to_device_(device, host.kind(), true, false)
}

/// Copies a CPU tensor into an existing tensor on any device.
pub(crate) fn upload_into(target: &Tensor, host: &Tensor) {
    let non_blocking = true;
    let [] = call!(c"aten::copy_", target, &pin_if_needed(host, target.device()), non_blocking);
}

/// Makes a flat tensor of `count` elements on a device. `fill` writes the bytes straight into the
/// host buffer that the copy reads.
pub fn upload_with(
    count: usize,
    (kind, device): (Kind, Device),
    fill: impl FnOnce(&mut [u8]) -> Result<()>,
) -> Result<Tensor> {
    let mut host = Tensor::f_empty([count as i64], (kind, Device::Cpu))?;
    if device.is_cuda() {
        // `None` keeps the dtype, the layout and the device.
        let unchanged = Argument::None;
        let pin_memory = true;
        [host] = call!(c"aten::empty_like", &host, unchanged, unchanged, unchanged, pin_memory);
    }

    if count > 0 {
        let byte_count = count * kind.elt_size_in_bytes();
        // SAFETY: `host` is contiguous, has `byte_count` bytes, and nothing else refers to it.
        let bytes = unsafe { std::slice::from_raw_parts_mut(host.data_ptr().cast(), byte_count) };
        fill(bytes)?;
    }
    Ok(host.f_to_device_(device, kind, true, false)?)
}

/// A pinned copy of `host` if it is bound for a GPU, and otherwise `host` itself.
fn pin_if_needed(host: &Tensor, device: Device) -> Tensor {
    if !device.is_cuda() {
        return host.shallow_clone();
    }
    let [pinned] = call!(c"aten::_pin_memory", host);
    pinned
}
