//! Lends an environment's workers to episodes, and applies its timeout and its retries.
//!
//! A worker holds one episode at a time. It is reused only if that episode ended well.

use arc_rollout::retry::{RetryPolicy, Setback};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use arc_rollout::{CancellationToken, FatalError};
use parking_lot::{Condvar, Mutex};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::config::EnvConfig;
use crate::workers::process::{Exception, Launcher, POLL_INTERVAL, Worker};

/// How often a request that raises an exception is tried without a pause.
const IMMEDIATE_TRIES: u32 = 3;
/// During an outage, the pause between further tries doubles from the first of these to the second.
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(10);

/// Shows a warning to the user.
pub type Warn = Arc<dyn Fn(String) + Send + Sync>;

pub(crate) struct WorkerPool {
    launcher: Mutex<Launcher>,
    state: Mutex<PoolState>,
    lease_ended: Condvar,
    /// The environment's config section, for messages.
    section: String,
    /// How long a request may take, for each episode that it covers.
    timeout: Duration,
    /// How long a request is retried during an outage.
    patience: Duration,
    cancellation: CancellationToken,
    warn: Warn,
    /// Many episodes meet the same outage, and only the first warns of it.
    outage_is_reported: AtomicBool,
}

struct PoolState {
    idle_workers: Vec<Worker>,
    /// How many more leases the `concurrency` setting allows.
    available_leases: usize,
}

/// A worker that is lent to one episode. Unless [`Lease::release`] is called, dropping the lease
/// kills the worker.
pub(crate) struct Lease<'a> {
    pool: &'a WorkerPool,
    worker: Option<Worker>,
}

impl WorkerPool {
    /// `python` must have `arc_train`. Fails if the user's modules cannot be imported.
    pub(crate) fn start(
        config: &EnvConfig,
        python: &Path,
        cancellation: &CancellationToken,
        warn: Warn,
    ) -> Result<Self> {
        let settings = &config.settings;
        let section = config.section();
        let code = json!({"section": section, "env": settings, "tools": config.harness.tools});
        let launcher = Launcher::start(python, &code, &section)?;

        let available_leases = settings.concurrency.unwrap_or(usize::MAX);
        Ok(Self {
            launcher: Mutex::new(launcher),
            state: Mutex::new(PoolState { idle_workers: Vec::new(), available_leases }),
            lease_ended: Condvar::new(),
            section,
            timeout: Duration::try_from_secs_f64(settings.timeout_seconds)?,
            patience: Duration::try_from_secs_f64(settings.patience_seconds)?,
            cancellation: cancellation.clone(),
            warn,
            outage_is_reported: AtomicBool::new(false),
        })
    }

    /// Lends an idle worker, or forks a new one. Blocks while `concurrency` workers are lent out.
    /// That wait needs no timeout, because every call of those workers has one.
    pub(crate) fn lease(&self) -> Result<Lease<'_>> {
        let mut state = self.state.lock();
        while state.available_leases == 0 {
            self.cancellation.check()?;
            self.lease_ended.wait_for(&mut state, POLL_INTERVAL);
        }
        state.available_leases -= 1;
        // The lease exists before the fork, so that a failed fork gives the slot back.
        let mut lease = Lease { pool: self, worker: state.idle_workers.pop() };
        drop(state);

        if lease.worker.is_none() {
            lease.worker = Some(self.launcher.lock().fork(Some(self.timeout))?);
        }
        Ok(lease)
    }

    fn report_outage(&self, what: &str, cause: &str) {
        if !self.outage_is_reported.swap(true, Ordering::Relaxed) {
            let section = &self.section;
            (self.warn)(format!(
                "trying {what} again for up to `{section}.patience_seconds`, as {cause}"
            ));
        }
    }
}

impl Lease<'_> {
    /// Sends a request once. `what` names the request in messages. After an `Err`, drop the lease.
    pub(crate) fn ask<T: DeserializeOwned>(&mut self, what: &str, request: &Value) -> Result<T> {
        self.call(what, request, 1)?.map_err(Exception::into_error)
    }

    /// Sends a request that is safe to repeat, and retries it on the same worker if it raises an
    /// exception. `episodes` is the number of episodes that it covers, which scales the timeout.
    ///
    /// Every exception gets [`IMMEDIATE_TRIES`]. One that may be an outage is then retried with
    /// backoff for `patience_seconds`. An exception that outlasts its retries ends the job, with
    /// `context` as the summary. A crash or a timeout is returned at once, because the worker and
    /// the episode's state are lost: `arc_rollout::retry` then repeats the work from its start.
    pub(crate) fn insist<T: DeserializeOwned>(
        &mut self,
        what: &str,
        request: &Value,
        episodes: u32,
        context: impl Fn() -> String,
    ) -> Result<T> {
        let pool = self.pool;
        let started = Instant::now();
        let mut failed_tries = 0;
        let policy = RetryPolicy::exponential(FIRST_BACKOFF, MAX_BACKOFF);
        let result = policy.run(&pool.cancellation, || {
            let exception = match self.call(what, request, episodes)? {
                Ok(result) => return Ok(result),
                Err(exception) => exception,
            };

            failed_tries += 1;
            if failed_tries < IMMEDIATE_TRIES {
                return Err(Setback::Immediate);
            }
            if !exception.may_be_outage || started.elapsed() >= pool.patience {
                return Err(Setback::Permanent(
                    exception.into_error().context(FatalError(context())),
                ));
            }
            pool.report_outage(what, &exception.cause);
            Err(Setback::Transient(exception.into_error()))
        })?;

        if failed_tries >= IMMEDIATE_TRIES {
            pool.outage_is_reported.store(false, Ordering::Relaxed);
        }
        Ok(result)
    }

    /// Returns the worker to the pool, for another episode.
    pub(crate) fn release(mut self) {
        self.pool.state.lock().idle_workers.extend(self.worker.take());
    }

    /// One try of a request, which fails if it times out or the job is cancelled.
    fn call<T: DeserializeOwned>(
        &mut self,
        what: &str,
        request: &Value,
        episodes: u32,
    ) -> Result<Result<T, Exception>> {
        let WorkerPool { timeout, cancellation, section, .. } = self.pool;
        let worker = self.worker.as_mut().context("the worker has been released")?;

        let started = Instant::now();
        worker.call(what, request, || {
            cancellation.check()?;
            ensure!(
                started.elapsed() < *timeout * episodes,
                "{what} took more than `{section}.timeout_seconds`, {}",
                timeout.as_secs_f64()
            );
            Ok(())
        })
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        // The worker ends before its slot is free, so that `concurrency` bounds the processes too.
        drop(self.worker.take());
        self.pool.state.lock().available_leases += 1;
        self.pool.lease_ended.notify_one();
    }
}
