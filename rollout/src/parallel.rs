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
    let most_failures = MOST_FAILURES_IN_A_ROW.min(if has_succeeded { usize::MAX } else { count });
    let next = AtomicUsize::new(0);
    let with_retries = |index| {
        let again =
            |result: Result<T>| result.or_else(|e| if is_final(&e) { Err(e) } else { work(index) });
        let result = (1..TRIES).fold(work(index), |result, _| again(result));
        if result.as_ref().is_err_and(is_final) {
            next.fetch_max(count, Ordering::Relaxed);
        }
        result
    };
    std::thread::scope(|scope| {
        let (finished, results) = channel();
        for _ in 0..threads.min(count) {
            let (finished, next, with_retries) = (finished.clone(), &next, &with_retries);
            scope.spawn(move || {
                let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
                let mut indices = indices.take_while(|index| *index < count);
                indices.all(|index| finished.send((index, with_retries(index))).is_ok())
            });
        }
        drop(finished);
        let (mut failures, mut fatal) = (0, None);
        for (index, result) in results {
            failures = if result.is_ok() { 0 } else { failures + 1 };
            match result {
                Err(_) if fatal.is_some() => {}
                Err(error) if is_final(&error) => fatal = Some(error),
                Err(error) if failures == most_failures => {
                    next.fetch_max(count, Ordering::Relaxed);
                    fatal = Some(error.context("episodes keep failing"));
                }
                result => take(index, result)?,
            }
        }
        fatal.map_or(Ok(()), Err)
    })
}

fn is_final(error: &anyhow::Error) -> bool {
    error.is::<Cancelled>() || error.is::<FatalError>()
}
