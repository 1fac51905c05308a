//! Ends the work of all threads of a job, whatever they are waiting for.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use anyhow::Result;

const BETWEEN_LOOKS: Duration = Duration::from_millis(50);
const NO_SIGNAL: usize = usize::MAX;

/// A flag that clones share.
#[derive(Clone, Debug, Default)]
pub struct Halt(Arc<AtomicUsize>);

/// The error of work that a [`Halt`] has ended.
#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Halted {
    /// The signal that raised it, if one did.
    pub signal: Option<usize>,
}

/// A failure that no other try or episode can escape, so the job ends with it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Hopeless(pub String);

impl Halt {
    /// Where a signal's handler stores its number.
    pub fn cell(&self) -> Arc<AtomicUsize> {
        Arc::clone(&self.0)
    }

    /// Raises it, unless it is raised.
    pub fn raise(&self, signal: Option<usize>) {
        let cause = signal.unwrap_or(NO_SIGNAL);
        let _ = self.0.compare_exchange(0, cause, Ordering::Relaxed, Ordering::Relaxed);
    }

    /// Lowers it, unless a signal has raised it.
    pub fn lower(&self) {
        let _ = self.0.compare_exchange(NO_SIGNAL, 0, Ordering::Relaxed, Ordering::Relaxed);
    }

    /// The signal that has raised it, if one has.
    pub fn signal(&self) -> Option<usize> {
        self.check().err()?.signal
    }

    /// Fails if it is raised.
    pub fn check(&self) -> Result<(), Halted> {
        match self.0.load(Ordering::Relaxed) {
            0 => Ok(()),
            cause => Err(Halted { signal: Some(cause).filter(|cause| *cause != NO_SIGNAL) }),
        }
    }

    /// The next value, or `None` if its sender has gone.
    pub fn receive<T>(&self, values: &Receiver<T>) -> Result<Option<T>, Halted> {
        loop {
            self.check()?;
            match values.recv_timeout(BETWEEN_LOOKS) {
                Err(RecvTimeoutError::Timeout) => {}
                received => return Ok(received.ok()),
            }
        }
    }

    /// Sleeps, unless it is raised.
    pub fn sleep(&self, time: Duration) -> Result<(), Halted> {
        let started = Instant::now();
        while let Some(left) = time.checked_sub(started.elapsed()) {
            self.check()?;
            std::thread::sleep(left.min(BETWEEN_LOOKS));
        }
        self.check()
    }

    /// Runs blocking `work` on a thread that is left behind if this is raised.
    pub fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
        self.check()?;
        let (done, result) = channel();
        std::thread::Builder::new().spawn(move || done.send(work()).is_ok())?;
        self.receive(&result)?.ok_or_else(|| anyhow::anyhow!("a thread has failed"))
    }
}
