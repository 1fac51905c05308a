//! The retry policy: how often failed work is tried again, and how long to wait in between.
//!
//! A caller picks a [`RetryPolicy`], and classifies each failure of its work as a [`Setback`].
//! Every wait ends as soon as the job is cancelled.

use std::cell::Cell;
use std::time::Duration;

use anyhow::Result;
use arc_data::files::is_bad_input;
use backon::{BlockingRetryable, ExponentialBuilder};

use crate::cancellation::{CancellationToken, Cancelled, FatalError};

const EPISODE_RETRIES: RetryPolicy = RetryPolicy::immediate().max_retries(2);

/// Tries `work`, such as an episode, up to three times without waiting.
///
/// If the last failure is an exception in the user's code, the error ends the job. Leaving out the
/// episodes that raise the exception would bias the set of episodes that remain.
pub fn with_retries<T>(work: impl Fn() -> Result<T>) -> Result<T> {
    // There are no waits to end, and `work` reports a cancellation itself.
    let never_cancelled = CancellationToken::default();
    let result = EPISODE_RETRIES.run(&never_cancelled, || work().map_err(Setback::Transient));

    result.map_err(|error| {
        if is_bad_input(&error) && !is_final(&error) {
            error.context(FatalError("an episode keeps failing".to_owned()))
        } else {
            error
        }
    })
}

/// Whether `error` ends the whole job, and not only one episode. Such an error is never retried.
pub fn is_final(error: &anyhow::Error) -> bool {
    error.is::<Cancelled>() || error.is::<FatalError>()
}

/// Why an attempt gave no result, which decides what happens next.
/// The `?` operator turns any error into [`Setback::Permanent`].
#[derive(Debug)]
pub enum Setback {
    /// Another attempt would fail too, so the error is returned at once.
    Permanent(anyhow::Error),
    /// The failure may pass. The next attempt follows after the policy's wait.
    Transient(anyhow::Error),
    /// The failure may pass, and the server has said in a `Retry-After` header how long to wait.
    /// This wait replaces the policy's wait.
    RetryAfter(anyhow::Error, Duration),
    /// The next attempt follows at once, and does not count as a retry. This is for an attempt that
    /// has removed the cause of its failure, for example by moving to another server.
    Immediate,
}

impl<E: Into<anyhow::Error>> From<E> for Setback {
    fn from(error: E) -> Self {
        Self::Permanent(error.into())
    }
}

/// A schedule of waits between attempts. Retries are unlimited unless [`Self::max_retries`] is set.
#[derive(Clone, Copy, Debug)]
pub struct RetryPolicy {
    backoff: ExponentialBuilder,
}

impl RetryPolicy {
    /// Retries without waiting.
    pub const fn immediate() -> Self {
        Self::constant(Duration::ZERO)
    }

    /// Waits equally long before every retry.
    pub const fn constant(wait: Duration) -> Self {
        Self::exponential(wait, wait)
    }

    /// Doubles the wait after each retry, up to `longest_wait`.
    pub const fn exponential(first_wait: Duration, longest_wait: Duration) -> Self {
        let backoff = ExponentialBuilder::new()
            .with_min_delay(first_wait)
            .with_max_delay(longest_wait)
            .without_max_times();
        Self { backoff }
    }

    /// Limits the number of attempts that may follow the first attempt.
    pub const fn max_retries(self, retries: usize) -> Self {
        Self { backoff: self.backoff.with_max_times(retries) }
    }

    /// Calls `attempt` until it succeeds or fails permanently, or the retries are used up. Returns
    /// the last attempt's error, or [`Cancelled`] if the job is cancelled during a wait.
    pub fn run<T>(
        self,
        cancellation: &CancellationToken,
        attempt: impl FnMut() -> Result<T, Setback>,
    ) -> Result<T> {
        self.run_with_warning(cancellation, |_| {}, attempt)
    }

    /// Like [`Self::run`], but also calls `warn` with the error that causes the first retry.
    pub fn run_with_warning<T>(
        self,
        cancellation: &CancellationToken,
        warn: impl FnOnce(&anyhow::Error),
        mut attempt: impl FnMut() -> Result<T, Setback>,
    ) -> Result<T> {
        // backon's blocking sleeper can neither fail nor see the error. So backon only schedules
        // each wait, and the wait itself is the first step of the next attempt.
        let scheduled_wait = Cell::new(None);
        let wait_and_attempt = || {
            if let Some(wait) = scheduled_wait.take() {
                cancellation.sleep(wait).map_err(|error| FailedAttempt::permanent(error.into()))?;
            }
            counted_attempt(&mut attempt)
        };

        let mut pending_warning = Some(warn);
        let schedule_wait = |failed: &FailedAttempt, backoff_wait: Duration| {
            scheduled_wait.set(Some(failed.retry_after.unwrap_or(backoff_wait)));
            if let Some(warn) = pending_warning.take() {
                warn(&failed.error);
            }
        };

        wait_and_attempt
            .retry(self.backoff)
            .sleep(|_: Duration| {})
            .when(|failed| failed.may_pass && !is_final(&failed.error))
            .notify(schedule_wait)
            .call()
            .map_err(|failed| failed.error)
    }
}

/// A failure that counts against the limit on retries.
struct FailedAttempt {
    error: anyhow::Error,
    may_pass: bool,
    retry_after: Option<Duration>,
}

impl FailedAttempt {
    fn permanent(error: anyhow::Error) -> Self {
        Self { error, may_pass: false, retry_after: None }
    }

    fn transient(error: anyhow::Error, retry_after: Option<Duration>) -> Self {
        Self { error, may_pass: true, retry_after }
    }
}

/// Calls `attempt` until its outcome is anything but [`Setback::Immediate`].
fn counted_attempt<T>(mut attempt: impl FnMut() -> Result<T, Setback>) -> Result<T, FailedAttempt> {
    loop {
        return match attempt() {
            Ok(value) => Ok(value),
            Err(Setback::Immediate) => continue,
            Err(Setback::Permanent(error)) => Err(FailedAttempt::permanent(error)),
            Err(Setback::Transient(error)) => Err(FailedAttempt::transient(error, None)),
            Err(Setback::RetryAfter(error, wait)) => {
                Err(FailedAttempt::transient(error, Some(wait)))
            }
        };
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use anyhow::anyhow;
    use arc_data::files::bad_input;
    use backon::BackoffBuilder;

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    /// Runs work that always fails. `setback` gets the number of the attempt, from 1.
    fn count_attempts(policy: RetryPolicy, setback: impl Fn(usize) -> Setback) -> usize {
        let mut attempts = 0;
        let result: Result<()> = policy.run(&CancellationToken::default(), || {
            attempts += 1;
            Err(setback(attempts))
        });
        assert!(result.is_err());
        attempts
    }

    #[test]
    fn an_episode_is_tried_three_times_and_the_last_error_is_returned() {
        let attempts = Cell::new(0);
        let result: Result<()> = with_retries(|| {
            attempts.set(attempts.get() + 1);
            Err(anyhow!("failure {}", attempts.get()))
        });

        let error = result.unwrap_err();
        assert_eq!(error.to_string(), "failure 3");
        assert!(!is_final(&error));
    }

    #[test]
    fn an_exception_that_the_users_code_always_raises_ends_the_job() {
        let result: Result<()> = with_retries(|| Err(bad_input("KeyError", "fix the reward")));
        assert!(is_final(&result.unwrap_err()));
    }

    #[test]
    fn permanent_and_final_errors_are_not_retried() {
        let policy = RetryPolicy::immediate().max_retries(5);
        let fatal = |_| Setback::Transient(FatalError("fatal".to_owned()).into());
        assert_eq!(count_attempts(policy, |_| anyhow!("permanent").into()), 1);
        assert_eq!(count_attempts(policy, fatal), 1);
    }

    #[test]
    fn an_immediate_attempt_does_not_count_as_a_retry() {
        let setback = |attempt| match attempt {
            1 | 3 | 4 => Setback::Immediate,
            _ => Setback::Transient(anyhow!("busy")),
        };
        assert_eq!(count_attempts(RetryPolicy::immediate().max_retries(1), setback), 5);
    }

    #[test]
    fn exponential_waits_double_up_to_the_longest() {
        let policy = RetryPolicy::exponential(Duration::from_millis(250), Duration::from_secs(3));
        let waits = policy.max_retries(6).backoff.build();
        let milliseconds: Vec<u128> = waits.map(|wait| wait.as_millis()).collect();
        assert_eq!(milliseconds, [250, 500, 1000, 2000, 3000, 3000]);
    }

    #[test]
    fn retry_after_replaces_the_policys_wait() {
        let asked_for = Duration::from_millis(30);
        let policy = RetryPolicy::constant(HOUR).max_retries(1);
        let started = Instant::now();

        assert_eq!(count_attempts(policy, |_| Setback::RetryAfter(anyhow!("429"), asked_for)), 2);
        assert!((asked_for..HOUR).contains(&started.elapsed()));
    }

    #[test]
    fn a_cancellation_ends_the_wait() {
        let cancellation = CancellationToken::default();
        let result: Result<()> = RetryPolicy::constant(HOUR).run(&cancellation, || {
            cancellation.cancel(None);
            Err(Setback::Transient(anyhow!("busy")))
        });
        assert!(result.unwrap_err().is::<Cancelled>());
    }

    #[test]
    fn there_is_a_warning_only_if_a_retry_follows() {
        for retries in [0, 3] {
            let mut has_warned = false;
            let result: Result<()> =
                RetryPolicy::immediate().max_retries(retries).run_with_warning(
                    &CancellationToken::default(),
                    |_| has_warned = true,
                    || Err(Setback::Transient(anyhow!("busy"))),
                );
            assert!(result.is_err());
            assert_eq!(has_warned, retries > 0);
        }
    }
}
