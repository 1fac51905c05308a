//! The interface to the transport between ranks, and tensor operations that are built on it.

use std::time::Duration;

use anyhow::Result;
use tch::{Kind, Tensor};

/// The error that a transport returns when a rank has fallen silent or has reported a failure.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct RankFailure(pub String);

/// The transport between ranks. It carries two kinds of traffic:
///
/// - Messages go from one rank to another. A rank may wait days for a message, and the wait fails
///   only if the other rank has died or fallen silent.
/// - Reductions and broadcasts act on a buffer on each rank, the *bucket*. They may time out, so
///   ranks start them only after a message has told them to.
///
/// # Safety
///
/// [`Collective::bucket`] must return memory on the model's device that lives as long as `self`.
/// The implementation may use that memory only in [`Collective::reduce`] and
/// [`Collective::broadcast`].
pub unsafe trait Collective: Sync {
    /// This process's rank.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// Returns once `rank` has taken the message. One thread at a time sends to each rank.
    fn send(&self, rank: usize, message: &[u8]) -> Result<()>;

    /// Waits for the next message from `rank`. One thread at a time receives from each rank.
    fn receive(&self, rank: usize) -> Result<Vec<u8>>;

    /// The address of the bucket, and the number of fp32 values that the bucket holds.
    fn bucket(&self) -> (usize, usize);

    /// Sums the first `count` numbers of all ranks' buckets into rank 0's bucket.
    fn reduce(&self, count: usize) -> Result<()>;

    /// Copies the first `count` numbers of rank 0's bucket into the other ranks' buckets.
    fn broadcast(&self, count: usize) -> Result<()>;

    /// Makes whatever rank 0 is waiting for fail with `cause`, and returns once rank 0 has ended.
    /// The failed rank stays alive until then, because a launcher leaves the other ranks little
    /// time to save after one rank has exited.
    fn report_failure(&self, _cause: &str) {}

    /// Fails at once if a rank has given no sign of life within the last `timeout`.
    fn check_heard_within(&self, _timeout: Duration) -> Result<()> {
        Ok(())
    }
}

impl dyn Collective + '_ {
    /// Sums a one-dimensional tensor over all ranks into rank 0's `flat`. On the other ranks, the
    /// contents of `flat` are undefined afterwards.
    pub(crate) fn reduce_tensor(&self, flat: &Tensor) -> Result<()> {
        self.through_bucket(flat, |count| self.reduce(count))
    }

    /// Copies rank 0's one-dimensional `flat` into `flat` on every other rank.
    pub(crate) fn broadcast_tensor(&self, flat: &Tensor) -> Result<()> {
        self.through_bucket(flat, |count| self.broadcast(count))
    }

    /// Copies each chunk of `flat` into the bucket, runs `operation` with the chunk's length, and
    /// copies the result back.
    fn through_bucket(&self, flat: &Tensor, operation: impl Fn(usize) -> Result<()>) -> Result<()> {
        let (address, length) = self.bucket();
        for mut chunk in flat.split(length as i64, 0) {
            // SAFETY: the trait guarantees that the bucket is valid memory on this device, and the
            // chunk is no longer than the bucket.
            let mut bucket = unsafe {
                Tensor::f_from_blob(address as _, &chunk.size(), &[1], Kind::Float, flat.device())
            }?;
            bucket.copy_(&chunk);
            operation(chunk.numel())?;
            chunk.copy_(&bucket);
        }
        Ok(())
    }
}
