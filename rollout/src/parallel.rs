//! Many episodes at once, a thread each, so that the loop itself can be plain blocking code.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::channel;

use anyhow::Result;

use crate::retry::{is_final, with_retries};

/// A job stops once more than one in so many of its latest episodes have failed.
const FAILED_ONE_IN: usize = 3;
/// Fewer failures stop only a smaller batch.
const FEWEST_FAILURES: usize = 16;
/// Quick failures finish first and slow ones last, so the share is of at least so many episodes.
const FEWEST_JUDGED: usize = 128;

/// Does `work` for each index below `count`, and hands `take` each result as it comes. Work that
/// fails is tried again, and `take` gets an `Err` if it never succeeds. After a failure that ends
/// the job nothing more is begun, but what finishes is still taken.
pub fn in_parallel<T: Send>(
    count: usize,
    threads: usize,
    work: impl Fn(usize) -> Result<T> + Sync,
    take: impl FnMut(usize, Result<T>) -> Result<()>,
) -> Result<()> {
    in_parallel_after(
        false,
        count,
        threads,
        |index| vec![(index, with_retries(|| work(index)))],
        take,
    )
}

/// The same for `work` that makes its own retries, and gives the results of any number of pieces. If
/// work of this kind `has_succeeded` before, a few pieces that all fail do not end the job.
pub(crate) fn in_parallel_after<T: Send>(
    has_succeeded: bool,
    count: usize,
    threads: usize,
    work: impl Fn(usize) -> Vec<(usize, Result<T>)> + Sync,
    mut take: impl FnMut(usize, Result<T>) -> Result<()>,
) -> Result<()> {
    let mut failures =
        if has_succeeded { FailureShare::after_successes(count) } else { FailureShare::new(count) };
    let next = AtomicUsize::new(0);
    let attempt = |index| {
        let results = work(index);
        if results.iter().any(|(_, result)| result.as_ref().is_err_and(is_final)) {
            next.fetch_max(count, Ordering::Relaxed);
        }
        results
    };
    std::thread::scope(|scope| {
        let (finished, results) = channel();
        for _ in 0..threads.min(count) {
            let (finished, next, attempt) = (finished.clone(), &next, &attempt);
            scope.spawn(move || {
                let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
                let mut indices = indices.take_while(|index| *index < count);
                indices.all(|index| finished.send(attempt(index)).is_ok())
            });
        }
        drop(finished);
        let mut fatal = None;
        for (index, result) in results.into_iter().flatten() {
            match failures.check(result) {
                Ok(Err(_)) | Err(_) if fatal.is_some() => {}
                Ok(result) => take(index, result)?,
                Err(error) => {
                    next.fetch_max(count, Ordering::Relaxed);
                    fatal = Some(error);
                }
            }
        }
        fatal.map_or(Ok(()), Err)
    })
}

/// Tells a failure that costs one episode from one that ends the job.
pub struct FailureShare {
    batch: usize,
    /// Whether each of the latest two batches' episodes has failed.
    latest: VecDeque<bool>,
    failed: usize,
}

impl FailureShare {
    /// For work that comes in batches of that size. A batch that fails whole ends the job.
    pub fn new(batch: usize) -> Self {
        Self { batch, latest: VecDeque::new(), failed: 0 }
    }

    /// The same for work that has succeeded before, of which a small batch may fail whole.
    pub fn after_successes(batch: usize) -> Self {
        Self::new(batch.max(FEWEST_FAILURES))
    }

    /// The outer error ends the job.
    pub fn check<T>(&mut self, result: Result<T>) -> Result<Result<T>> {
        self.latest.push_back(result.is_err());
        self.failed += usize::from(result.is_err());
        if self.latest.len() > FEWEST_JUDGED.max(2 * self.batch) {
            self.failed -= usize::from(self.latest.pop_front() == Some(true));
        }
        let judged = self.latest.len().max(self.batch.min(FEWEST_JUDGED));
        let are_too_many =
            self.failed >= FEWEST_FAILURES.min(self.batch) && FAILED_ONE_IN * self.failed > judged;
        match result {
            Err(error) if is_final(&error) => Err(error),
            Err(error) if are_too_many => Err(error.context("episodes keep failing")),
            result => Ok(result),
        }
    }
}
