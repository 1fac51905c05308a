//! Activation offloading: moves tensors to pinned host memory and back on a copy stream, while the
//! compute stream keeps working.
//!
//! GPU memory is only ever allocated and freed on the compute stream. A tensor that the copy stream
//! uses is therefore kept alive until the compute stream has waited for the copy.

use tch::{Device, Kind, Tensor};

use crate::failure::catch_failure;
use crate::libtorch::{Stream, call};
use crate::upload::PINNED_PIECE_BYTES;

/// A tensor that has been moved to the host.
pub struct HostTensor {
    /// The flattened tensor, in pieces of at most [`PINNED_PIECE_BYTES`].
    pieces: Vec<Tensor>,
    shape: Vec<i64>,
    /// The dtype, and the device that the tensor came from.
    options: (Kind, Device),
}

/// Runs copies between the host and one device so that they overlap with computation.
pub struct Offloader {
    compute: Stream,
    copy: Stream,
    /// Device tensors that the copy stream may still be reading or writing.
    in_flight: Vec<Tensor>,
}

impl Offloader {
    /// An offloader for the device that `like` is on.
    pub fn new(like: &Tensor) -> Self {
        let [compute, copy] = Stream::current_and_other(like);
        Self { compute, copy, in_flight: Vec::new() }
    }

    /// Starts a copy to the host. The tensor's memory is released by [`Offloader::wait`].
    pub fn to_host(&mut self, tensor: &Tensor) -> HostTensor {
        let flat = tensor.contiguous().view(-1);
        // A non-blocking copy from a GPU lands in pinned memory.
        let to_pinned = |piece: &Tensor| piece.to_device_(Device::Cpu, piece.kind(), true, true);
        let pieces = self.on_copy_stream(flat, |pieces| pieces.iter().map(to_pinned).collect());
        HostTensor { pieces, shape: tensor.size(), options: (tensor.kind(), tensor.device()) }
    }

    /// Starts a copy back to the device. The result may be read after [`Offloader::wait`].
    pub fn to_device(&mut self, host: &HostTensor) -> Tensor {
        let tensor = Tensor::empty(&host.shape, host.options);
        self.on_copy_stream(tensor.view(-1), |pieces| {
            for (target, source) in pieces.iter().zip(&host.pieces) {
                let non_blocking = true;
                let [] = call!(c"aten::copy_", target, source, non_blocking);
            }
        });
        tensor
    }

    /// Makes the compute stream wait for all copies started so far. The host does not wait.
    pub fn wait(&mut self) {
        if !self.in_flight.is_empty() {
            self.compute.wait_for(&self.copy);
            self.in_flight.clear();
        }
    }

    /// Splits a flat device tensor into pieces, and calls `copy` on them with the copy stream
    /// current.
    fn on_copy_stream<T>(&mut self, flat: Tensor, copy: impl FnOnce(&[Tensor]) -> T) -> T {
        let piece_length = PINNED_PIECE_BYTES / flat.kind().elt_size_in_bytes();
        let pieces = flat.split(piece_length as i64, 0);
        self.in_flight.push(flat);

        self.copy.wait_for(&self.compute);
        self.copy.make_current();
        let result = copy(&pieces);
        self.compute.make_current();
        result
    }
}

impl Drop for Offloader {
    /// An offloader is also dropped when memory runs out in the middle of a pass. The retry reuses
    /// the memory of the tensors in flight, so it must not start before their copies have ended.
    fn drop(&mut self) {
        // If the device itself has failed, a second panic would abort the process before the job
        // saves.
        let _ = catch_failure(|| {
            self.compute.make_current();
            self.wait();
            Ok(())
        });
    }
}
