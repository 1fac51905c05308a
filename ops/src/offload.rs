//! Moves tensors to pinned host memory and back, on a stream beside the one that computes.
//!
//! A GPU's memory is only ever allocated and freed on the compute stream. A tensor that the copy
//! stream uses is held until the compute stream has waited for it.

use tch::{Device, Kind, Tensor};

use crate::failure::catch_failure;
use crate::libtorch::{Stream, call};
use crate::upload::PINNED_PIECE_BYTES;

pub struct HostTensor {
    pieces: Vec<Tensor>,
    shape: Vec<i64>,
    options: (Kind, Device),
}

/// Copies that overlap with computing.
pub struct Offloader {
    compute: Stream,
    copy: Stream,
    in_flight: Vec<Tensor>,
}

impl Offloader {
    /// For tensors on the same device as this one.
    pub fn new(like: &Tensor) -> Self {
        let [compute, copy] = Stream::current_and_other(like);
        Self { compute, copy, in_flight: Vec::new() }
    }

    /// Starts a copy to the host. The tensor's memory is released by [`Offloader::wait`].
    pub fn to_host(&mut self, tensor: &Tensor) -> HostTensor {
        let flat = tensor.contiguous().view(-1);
        // A copy from a GPU that does not block lands in pinned memory.
        let pinned = |piece: &Tensor| piece.to_device_(Device::Cpu, piece.kind(), true, true);
        let pieces = self.on_copy_stream(flat, |pieces| pieces.iter().map(pinned).collect());
        HostTensor { pieces, shape: tensor.size(), options: (tensor.kind(), tensor.device()) }
    }

    /// Starts a copy back. The result may be read after [`Offloader::wait`].
    pub fn to_device(&mut self, host: &HostTensor) -> Tensor {
        let tensor = Tensor::empty(&host.shape, host.options);
        self.on_copy_stream(tensor.view(-1), |pieces| {
            for (to, from) in pieces.iter().zip(&host.pieces) {
                let [] = call!(c"aten::copy_", to, from, true);
            }
        });
        tensor
    }

    /// Makes later computing wait for the copies so far. The host does not wait.
    pub fn wait(&mut self) {
        if !self.in_flight.is_empty() {
            self.compute.wait_for(&self.copy);
            self.in_flight.clear();
        }
    }

    fn on_copy_stream<T>(&mut self, flat: Tensor, copy: impl FnOnce(&[Tensor]) -> T) -> T {
        let pieces = flat.split((PINNED_PIECE_BYTES / flat.kind().elt_size_in_bytes()) as i64, 0);
        self.in_flight.push(flat);
        self.copy.wait_for(&self.compute);
        self.copy.make_current();
        let result = copy(&pieces);
        self.compute.make_current();
        result
    }
}

impl Drop for Offloader {
    /// This also runs when memory has run out in the middle of a pass. The retry is given the
    /// memory of the tensors in flight, so it must not start before their copies have ended.
    fn drop(&mut self) {
        // If the device itself has failed, a second panic would abort the process before it saves.
        let _ = catch_failure(|| {
            self.compute.make_current();
            self.wait();
            Ok(())
        });
    }
}
