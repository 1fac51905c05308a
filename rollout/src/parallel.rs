//! Threads for work that has no policy and so is no episode, such as a game played by a script.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::channel;

use anyhow::Result;

use crate::failures::FailureShare;
use crate::retry::{is_final, with_retries};

/// Does `work` for each index below `count`, and hands `take` each result as it comes.
///
/// Work that fails is tried again, and `take` gets an `Err` if it never succeeds. After a failure
/// that ends the job nothing more is begun, but what still succeeds is taken.
pub fn in_parallel<T: Send>(
    count: usize,
    threads: usize,
    work: impl Fn(usize) -> Result<T> + Sync,
    mut take: impl FnMut(usize, Result<T>) -> Result<()>,
) -> Result<()> {
    let next_index = &AtomicUsize::new(0);
    let stop = || next_index.fetch_max(count, Ordering::Relaxed);
    let work = &work;

    std::thread::scope(|scope| {
        let (sender, results) = channel();
        for _ in 0..threads.min(count) {
            let sender = sender.clone();
            scope.spawn(move || {
                loop {
                    let index = next_index.fetch_add(1, Ordering::Relaxed);
                    if index >= count {
                        return;
                    }
                    let result = with_retries(|| work(index));
                    if result.as_ref().is_err_and(is_final) {
                        stop();
                    }
                    if sender.send((index, result)).is_err() {
                        return;
                    }
                }
            });
        }
        drop(sender);

        let mut failures = FailureShare::new(count);
        let mut fatal_error = None;
        for (index, result) in results {
            match failures.check(result) {
                // Once the job is ending, further failures are not reported.
                Ok(Err(_)) | Err(_) if fatal_error.is_some() => {}
                Ok(result) => take(index, result)?,
                Err(error) => {
                    stop();
                    fatal_error = Some(error);
                }
            }
        }
        fatal_error.map_or(Ok(()), Err)
    })
}
