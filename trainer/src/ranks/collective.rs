use std::time::Duration;

use anyhow::Result;
use tch::{Kind, Tensor};

/// A transport's account of a rank that has fallen silent or has reported a failure.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct RankFailure(pub String);

/// The transport between ranks. Messages may wait for days, and fail if the other rank has died or
/// fallen silent. The bucket's operations may time out, so ranks enter them only after a message has told
/// them to.
///
/// # Safety
///
/// [`Collective::bucket`] must give memory on the model's device that lives as long as `self`, and
/// that nothing else uses but [`Collective::reduce`] and [`Collective::broadcast`].
pub unsafe trait Collective: Sync {
    fn rank(&self) -> usize;

    fn size(&self) -> usize;

    /// Returns once `rank` has taken the message. One thread at a time sends to each rank.
    fn send(&self, rank: usize, message: &[u8]) -> Result<()>;

    /// The next message from `rank`. One thread at a time receives from each.
    fn receive(&self, rank: usize) -> Result<Vec<u8>>;

    /// The address and length of an fp32 buffer.
    fn bucket(&self) -> (usize, usize);

    /// Sums the first `count` numbers of all ranks' buckets into that of rank 0.
    fn reduce(&self, count: usize) -> Result<()>;

    /// Copies the first `count` numbers of rank 0's bucket into those of the others.
    fn broadcast(&self, count: usize) -> Result<()>;

    /// Makes whatever rank 0 waits for fail with this cause, and returns once that rank has ended.
    /// A launcher gives the others little time to save after one rank has gone.
    fn report_failure(&self, _cause: &str) {}

    /// Fails at once if a rank has given no sign of life for so long.
    fn check_heard_within(&self, _time: Duration) -> Result<()> {
        Ok(())
    }
}

impl dyn Collective + '_ {
    /// Makes rank 0's `flat` the sum of all ranks'. The others' is left undefined.
    pub(crate) fn sum(&self, flat: &Tensor) -> Result<()> {
        self.through_bucket(flat, |count| self.reduce(count))
    }

    /// Makes every rank's `flat` that of rank 0.
    pub(crate) fn share(&self, flat: &Tensor) -> Result<()> {
        self.through_bucket(flat, |count| self.broadcast(count))
    }

    fn through_bucket(&self, flat: &Tensor, operation: impl Fn(usize) -> Result<()>) -> Result<()> {
        let (address, length) = self.bucket();
        for mut piece in flat.split(length as i64, 0) {
            // SAFETY: the trait's promise, and the piece is no longer than the bucket.
            let mut bucket = unsafe {
                Tensor::f_from_blob(address as _, &piece.size(), &[1], Kind::Float, flat.device())
            }?;
            bucket.copy_(&piece);
            operation(piece.numel())?;
            piece.copy_(&bucket);
        }
        Ok(())
    }
}
