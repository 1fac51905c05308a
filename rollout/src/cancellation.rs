//! Cancels a job: all of its threads stop, whatever they are waiting for.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use arc_data::files::failure;

/// How often a thread that waits looks whether the job has been cancelled.
pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(50);

// A token's cell holds one of these two values, or the number of the signal that cancelled the job.
const NOT_CANCELLED: usize = 0;
const CANCELLED_WITHOUT_SIGNAL: usize = usize::MAX;

/// A flag that tells work to stop. Clones share the flag.
#[derive(Clone, Debug, Default)]
pub struct CancellationToken(Arc<AtomicUsize>);

/// The error of work that a [`CancellationToken`] has ended.
#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Cancelled {
    /// The number of the signal, such as SIGINT, if a signal caused the cancellation.
    pub signal: Option<usize>,
}

/// A failure that is never retried, and ends the job.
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
    /// The cell in which a signal handler stores the signal's number.
    pub fn cell(&self) -> Arc<AtomicUsize> {
        Arc::clone(&self.0)
    }

    /// Cancels the work. If it is already cancelled, the first cause is kept.
    pub fn cancel(&self, signal: Option<usize>) {
        self.replace_if(NOT_CANCELLED, signal.unwrap_or(CANCELLED_WITHOUT_SIGNAL));
    }

    /// Takes a cancellation back, unless a signal caused it.
    pub fn reset(&self) {
        self.replace_if(CANCELLED_WITHOUT_SIGNAL, NOT_CANCELLED);
    }

    fn replace_if(&self, expected: usize, new: usize) {
        let _ = self.0.compare_exchange(expected, new, Ordering::Relaxed, Ordering::Relaxed);
    }

    /// The signal that has cancelled the work, if any.
    pub fn signal(&self) -> Option<usize> {
        self.check().err()?.signal
    }

    /// Fails if the work has been cancelled.
    pub fn check(&self) -> Result<(), Cancelled> {
        match self.0.load(Ordering::Relaxed) {
            NOT_CANCELLED => Ok(()),
            CANCELLED_WITHOUT_SIGNAL => Err(Cancelled { signal: None }),
            signal => Err(Cancelled { signal: Some(signal) }),
        }
    }

    /// Waits for a channel's next value, and fails early once cancelled. Returns `None` if all
    /// senders have been dropped.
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

    /// Runs blocking `work` on a thread of its own, and waits for the result. After a cancellation
    /// this fails at once, and the thread is left to finish alone.
    pub fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
        self.check()?;
        let (sender, receiver) = channel();
        std::thread::Builder::new().spawn(move || sender.send(work()).is_ok())?;
        self.receive(&receiver)?.context("a background thread has panicked")
    }
}
