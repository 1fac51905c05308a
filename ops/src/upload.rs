//! Copies to a GPU that the host does not wait for.
//!
//! A copy from pageable memory may wait for all that the GPU has still to do, so these go through
//! pinned memory. libtorch caches that, and reuses a block once its copy has finished.

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use crate::libtorch::{Argument, call};

/// libtorch rounds a pinned allocation up to a power of two, and pinning is slow. Large tensors
/// cross in pieces of this one size, which waste little and are reused.
pub const PINNED_PIECE_BYTES: usize = 64 << 20;

/// A CPU tensor on that device. For the CPU it is the same tensor.
pub fn upload(host: &Tensor, device: Device) -> Tensor {
    staged(host, device).to_device_(device, host.kind(), true, false)
}

/// The same into an existing tensor.
pub(crate) fn upload_into(target: &Tensor, host: &Tensor) {
    let [] = call!(c"aten::copy_", target, &staged(host, target.device()), true);
}

/// `count` numbers on a device, whose bytes `fill` writes straight into the host's side of the copy.
pub fn upload_with(
    count: usize,
    (kind, device): (Kind, Device),
    fill: impl FnOnce(&mut [u8]) -> Result<()>,
) -> Result<Tensor> {
    let mut host = Tensor::f_empty([count as i64], (kind, Device::Cpu))?;
    if device.is_cuda() {
        // The number type, layout and device stay, and the memory is pinned.
        let same = Argument::None;
        [host] = call!(c"aten::empty_like", &host, same, same, same, true);
    }
    if count > 0 {
        let length = count * kind.elt_size_in_bytes();
        // SAFETY: the tensor is contiguous, has that many bytes, and nothing else refers to it.
        fill(unsafe { std::slice::from_raw_parts_mut(host.data_ptr().cast(), length) })?;
    }
    Ok(host.f_to_device_(device, kind, true, false)?)
}

fn staged(host: &Tensor, device: Device) -> Tensor {
    if !device.is_cuda() {
        return host.shallow_clone();
    }
    let [pinned] = call!(c"aten::_pin_memory", host);
    pinned
}
