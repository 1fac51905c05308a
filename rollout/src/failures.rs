//! Tells a failure that costs one episode from one that ends the job.

use std::collections::VecDeque;

use anyhow::Result;

use crate::retry::is_final;

/// A job stops once more than one in this many of its latest episodes have failed.
const FAILED_ONE_IN: usize = 3;
/// Fewer failures than this stop a job only if its whole batch is smaller.
const MIN_FAILURES: usize = 16;
/// Quick failures finish first and slow successes last, so the share is taken of at least this many
/// episodes.
const MIN_WINDOW: usize = 128;

/// The share of a job's latest episodes that have failed.
pub struct FailureShare {
    batch_size: usize,
    /// Whether each of the latest episodes has failed. It holds at least two batches.
    window: VecDeque<bool>,
    failed: usize,
    /// Whether work of this kind has ever succeeded.
    has_succeeded: bool,
}

impl FailureShare {
    /// For work that comes in batches of this size. A batch that fails whole ends the job.
    pub fn new(batch_size: usize) -> Self {
        Self { batch_size, window: VecDeque::new(), failed: 0, has_succeeded: false }
    }

    /// For work of a kind that has succeeded before. A small batch may then fail whole, as when a
    /// resumed job has only its hardest episodes left.
    pub fn after_successes(batch_size: usize) -> Self {
        Self { has_succeeded: true, ..Self::new(batch_size.max(MIN_FAILURES)) }
    }

    /// Forgets the failures so far, and judges a batch of this size on its own.
    pub(crate) fn begin_batch(&mut self, batch_size: usize) {
        *self = if self.has_succeeded {
            Self::after_successes(batch_size)
        } else {
            Self::new(batch_size)
        };
    }

    /// Counts one result. The outer error ends the job, and the inner one costs only that episode.
    pub fn check<T>(&mut self, result: Result<T>) -> Result<Result<T>> {
        self.has_succeeded |= result.is_ok();
        self.window.push_back(result.is_err());
        self.failed += usize::from(result.is_err());
        if self.window.len() > MIN_WINDOW.max(2 * self.batch_size) {
            self.failed -= usize::from(self.window.pop_front() == Some(true));
        }

        let judged = self.window.len().max(self.batch_size.min(MIN_WINDOW));
        let are_too_many = self.failed >= MIN_FAILURES.min(self.batch_size)
            && FAILED_ONE_IN * self.failed > judged;
        match result {
            Err(error) if is_final(&error) => Err(error),
            Err(error) if are_too_many => Err(error.context("episodes keep failing")),
            result => Ok(result),
        }
    }
}
