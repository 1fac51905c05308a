//! Many episodes at once, a thread each, so that the loop itself can be plain blocking code.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::channel;

use anyhow::Result;

use crate::cancellation::{Cancelled, FatalError};

const TRIES: usize = 3;
/// After this many failed episodes in a row the job stops.
const MOST_FAILURES_IN_A_ROW: usize = 16;

/// Does `work` for each index below `count`, and hands `take` each result as it comes. Work that
/// fails is tried again, and `take` gets an `Err` if it never succeeds. After a failure that ends
/// the job nothing more is begun, but what finishes is still taken.
pub fn in_parallel<T: Send>(
    count: usize,
    threads: usize,
    work: impl Fn(usize) -> Result<T> + Sync,
    take: impl FnMut(usize, Result<T>) -> Result<()>,
) -> Result<()> {
    in_parallel_after(false, count, threads, work, take)
}

/// If work of this kind `has_succeeded` before, a few pieces that all fail do not end the job.
pub(crate) fn in_parallel_after<T: Send>(
    has_succeeded: bool,
    count: usize,
    threads: usize,
    work: impl Fn(usize) -> Result<T> + Sync,
    mut take: impl FnMut(usize, Result<T>) -> Result<()>,
) -> Result<()> {
    let mut failures = FailureStreak::new(if has_succeeded { usize::MAX } else { count });
    let next = AtomicUsize::new(0);
    let attempt = |index| {
        let result = with_retries(|| work(index));
        if result.as_ref().is_err_and(is_final) {
            next.fetch_max(count, Ordering::Relaxed);
        }
        result
    };
    std::thread::scope(|scope| {
        let (finished, results) = channel();
        for _ in 0..threads.min(count) {
            let (finished, next, attempt) = (finished.clone(), &next, &attempt);
            scope.spawn(move || {
                let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
                let mut indices = indices.take_while(|index| *index < count);
                indices.all(|index| finished.send((index, attempt(index))).is_ok())
            });
        }
        drop(finished);
        let mut fatal = None;
        for (index, result) in results {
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

/// Does `work` again after a failure, unless that is one that ends the job.
pub fn with_retries<T>(work: impl Fn() -> Result<T>) -> Result<T> {
    (1..TRIES)
        .fold(work(), |result, _| result.or_else(|e| if is_final(&e) { Err(e) } else { work() }))
}

/// Tells a failure that costs one episode from one that ends the job.
pub struct FailureStreak {
    length: usize,
    most: usize,
}

impl FailureStreak {
    /// For work that comes in batches of `count`. A batch that fails whole ends the job.
    pub fn new(count: usize) -> Self {
        Self { length: 0, most: MOST_FAILURES_IN_A_ROW.min(count) }
    }

    /// The outer error ends the job.
    pub fn check<T>(&mut self, result: Result<T>) -> Result<Result<T>> {
        self.length = if result.is_ok() { 0 } else { self.length + 1 };
        match result {
            Err(error) if is_final(&error) => Err(error),
            Err(error) if self.length >= self.most => Err(error.context("episodes keep failing")),
            result => Ok(result),
        }
    }
}

/// Whether it ends the job at once, and not only one episode.
pub fn is_final(error: &anyhow::Error) -> bool {
    error.is::<Cancelled>() || error.is::<FatalError>()
}
