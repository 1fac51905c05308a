//! Ends the work of all threads of a job, whatever they are waiting for.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use anyhow::Result;
use arc_data::files::failure;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
const NO_SIGNAL: usize = usize::MAX;

/// Clones share the flag.
#[derive(Clone, Debug, Default)]
pub struct CancellationToken(Arc<AtomicUsize>);

/// The error of work that a [`CancellationToken`] has ended.
#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Cancelled {
    pub signal: Option<usize>,
}

/// A failure that is not retried: it ends the job.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct FatalError(pub String);

impl FatalError {
    /// An error that reads "`summary`: `detail`", and has a hint.
    pub fn hinted(summary: &str, detail: impl ToString, hint: impl Into<String>) -> anyhow::Error {
        failure(detail.to_string(), hint).context(Self(summary.to_owned()))
    }
}

impl CancellationToken {
    /// Where a signal's handler stores its number.
    pub fn cell(&self) -> Arc<AtomicUsize> {
        Arc::clone(&self.0)
    }

    /// An earlier cause is kept.
    pub fn cancel(&self, signal: Option<usize>) {
        let cause = signal.unwrap_or(NO_SIGNAL);
        let _ = self.0.compare_exchange(0, cause, Ordering::Relaxed, Ordering::Relaxed);
    }

    /// Takes a cancellation back, unless a signal caused it.
    pub fn reset(&self) {
        let _ = self.0.compare_exchange(NO_SIGNAL, 0, Ordering::Relaxed, Ordering::Relaxed);
    }

    pub fn signal(&self) -> Option<usize> {
        self.check().err()?.signal
    }

    pub fn check(&self) -> Result<(), Cancelled> {
        match self.0.load(Ordering::Relaxed) {
            0 => Ok(()),
            cause => Err(Cancelled { signal: Some(cause).filter(|cause| *cause != NO_SIGNAL) }),
        }
    }

    /// The next value, or `None` if its sender has gone.
    pub fn receive<T>(&self, values: &Receiver<T>) -> Result<Option<T>, Cancelled> {
        loop {
            self.check()?;
            match values.recv_timeout(POLL_INTERVAL) {
                Err(RecvTimeoutError::Timeout) => {}
                received => return Ok(received.ok()),
            }
        }
    }

    /// Sleeps, and fails early once cancelled.
    pub fn sleep(&self, time: Duration) -> Result<(), Cancelled> {
        let started = Instant::now();
        while let Some(left) = time.checked_sub(started.elapsed()) {
            self.check()?;
            std::thread::sleep(left.min(POLL_INTERVAL));
        }
        self.check()
    }

    /// Runs blocking `work` on a thread that is detached once cancelled.
    pub fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
        self.check()?;
        let (done, result) = channel();
        std::thread::Builder::new().spawn(move || done.send(work()).is_ok())?;
        self.receive(&result)?.ok_or_else(|| anyhow::anyhow!("a thread has failed"))
    }
}
