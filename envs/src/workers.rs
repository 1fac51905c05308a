//! The processes that run a user's code. Each holds one episode at a time, and is used again after
//! one that ended well. A request and its reply are a line of JSON each.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use arc_data::files::{MAX_RECORD_BYTES, bad_input};
use arc_rollout::{CancellationToken, FatalError};
use arc_sandbox::ForkServer;
use parking_lot::{Condvar, Mutex};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::config::EnvConfig;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// Of a request whose exception does not look like an outage.
const TRIES: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

pub(crate) struct WorkerPool {
    launch: Launch,
    /// It has imported the user's modules.
    server: Mutex<Arc<ForkServer>>,
    state: Mutex<State>,
    released: Condvar,
    timeout: Duration,
    patience: Duration,
    cancellation: CancellationToken,
    warn: Warn,
    /// Whether the present outage has been reported.
    is_waiting: AtomicBool,
}

pub type Warn = Arc<dyn Fn(String) + Send + Sync>;

struct Launch {
    python: PathBuf,
    /// What to import, as JSON.
    code: String,
    section: String,
}

struct State {
    idle: Vec<Worker>,
    /// How many more may be leased.
    free: usize,
}

struct Worker {
    socket: BufReader<UnixStream>,
    server: Arc<ForkServer>,
    /// `None` once it has been reaped.
    pid: Option<i32>,
}

/// A worker for one episode. Unless it is released, its process ends with it.
pub(crate) struct Lease<'a> {
    pool: &'a WorkerPool,
    worker: Option<Worker>,
}

/// What any reply has in place of its result, if the user's code failed.
#[derive(Deserialize)]
struct Failure {
    /// The cause, and a hint.
    error: Option<(String, String)>,
    /// The exception is of a kind that an outage raises, and not a mistake in the code.
    #[serde(default)]
    may_pass: bool,
}

impl WorkerPool {
    /// `python` must have `arc_train`. Fails if the user's modules cannot be imported.
    pub(crate) fn start(
        config: &EnvConfig,
        python: &Path,
        cancellation: &CancellationToken,
        warn: Warn,
    ) -> Result<Self> {
        let (settings, section) = (&config.settings, config.section());
        let code = json!({"section": section, "env": settings, "tools": config.harness.tools});
        let launch = Launch { python: python.to_owned(), code: code.to_string(), section };
        Ok(Self {
            server: Mutex::new(launch.start()?),
            launch,
            state: Mutex::new(State {
                idle: Vec::new(),
                free: settings.concurrency.unwrap_or(usize::MAX),
            }),
            released: Condvar::new(),
            timeout: Duration::try_from_secs_f64(settings.timeout_seconds)?,
            patience: Duration::try_from_secs_f64(settings.patience_seconds)?,
            cancellation: cancellation.clone(),
            warn,
            is_waiting: AtomicBool::new(false),
        })
    }

    /// Waits while `concurrency` episodes are under way. Each of their calls has a deadline.
    pub(crate) fn lease(&self) -> Result<Lease<'_>> {
        let mut state = self.state.lock();
        while state.free == 0 {
            self.cancellation.check()?;
            self.released.wait_for(&mut state, POLL_INTERVAL);
        }
        state.free -= 1;
        let mut lease = Lease { pool: self, worker: state.idle.pop() };
        drop(state);
        if lease.worker.is_none() {
            lease.worker = Some(self.fork()?);
        }
        Ok(lease)
    }

    fn fork(&self) -> Result<Worker> {
        let mut server = self.server.lock();
        if !server.is_alive() {
            *server = self.launch.start()?;
        }
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(POLL_INTERVAL))?;
        ours.set_write_timeout(Some(self.timeout))?;
        let pid = Some(server.fork(&json!({}), &[theirs.as_fd()])?);
        Ok(Worker { socket: BufReader::new(ours), server: Arc::clone(&server), pid })
    }
}

impl Launch {
    fn start(&self) -> Result<Arc<ForkServer>> {
        let mut command = Command::new(&self.python);
        // What a user's code prints must not mix with the data on stdout.
        command.args(["-P", "-u", "-m", "arc_train.envs", &self.code]).stdout(std::io::stderr());
        let server = ForkServer::spawn(command)
            .with_context(|| format!("cannot start {}", self.python.display()))?;
        let Failure { error, .. } = server.greeting().map_err(|_| {
            let message =
                format!("importing the code of `[{}]` ended Python, or took minutes", self.section);
            bad_input(message, "import it by hand to see why; slow work belongs in `__init__`")
        })?;
        error.map_or(Ok(Arc::new(server)), |(cause, hint)| Err(bad_input(cause, hint)))
    }
}

impl Lease<'_> {
    /// `what` names the request in a message. After an `Err` the worker is of no more use.
    pub(crate) fn ask<T: DeserializeOwned>(&mut self, what: &str, request: &Value) -> Result<T> {
        let line = self.exchange(what, request, 1)?;
        match serde_json::from_slice(&line)? {
            Failure { error: Some((cause, hint)), .. } => Err(bad_input(cause, hint)),
            Failure { error: None, .. } => Ok(serde_json::from_slice(&line)?),
        }
    }

    /// The same for a request about so many episodes, which can be repeated. After an exception it
    /// is, for as long as an outage may last. One that keeps coming ends the job, with `context`.
    pub(crate) fn insist<T: DeserializeOwned>(
        &mut self,
        what: &str,
        request: &Value,
        episodes: u32,
        context: impl Fn() -> String,
    ) -> Result<T> {
        let WorkerPool { patience, cancellation, warn, is_waiting, launch, .. } = self.pool;
        let started = Instant::now();
        let mut tries = 0;
        loop {
            let line = self.exchange(what, request, episodes)?;
            let Failure { error: Some((cause, hint)), may_pass } = serde_json::from_slice(&line)?
            else {
                if tries >= TRIES {
                    is_waiting.store(false, Ordering::Relaxed);
                }
                return Ok(serde_json::from_slice(&line)?);
            };
            tries += 1;
            if tries < TRIES {
                continue;
            }
            if !may_pass || started.elapsed() >= *patience {
                return Err(bad_input(cause, hint).context(FatalError(context())));
            }
            if !is_waiting.swap(true, Ordering::Relaxed) {
                let section = &launch.section;
                warn(format!(
                    "trying {what} again for up to `{section}.patience_seconds`, as {cause}"
                ));
            }
            let pause = FIRST_PAUSE.saturating_mul(1 << (tries - TRIES).min(16));
            cancellation.sleep(pause.min(LONGEST_PAUSE))?;
        }
    }

    /// The line that answers a request.
    fn exchange(&mut self, what: &str, request: &Value, episodes: u32) -> Result<Vec<u8>> {
        let WorkerPool { timeout, cancellation, launch, .. } = self.pool;
        let worker = self.worker.as_mut().context("the worker has been released")?;
        let (mut line, started) = (Vec::new(), Instant::now());
        let mut is_open =
            worker.socket.get_ref().write_all(format!("{request}\n").as_bytes()).is_ok();
        while is_open && line.last() != Some(&b'\n') {
            cancellation.check()?;
            ensure!(
                started.elapsed() < *timeout * episodes,
                "{what} took more than `{}.timeout_seconds`, {}",
                launch.section,
                timeout.as_secs_f64()
            );
            let room = MAX_RECORD_BYTES.saturating_sub(line.len());
            ensure!(room > 0, "{what} gave more than {} MiB", MAX_RECORD_BYTES >> 20);
            is_open = match worker.socket.by_ref().take(room as u64).read_until(b'\n', &mut line) {
                Ok(bytes) => bytes > 0,
                Err(error) => matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut),
            };
        }
        if !is_open {
            return Err(match worker.end()? {
                status @ 0.. => anyhow!("{what} ended its process with status {status}"),
                signal => anyhow!("the process of {what} was ended by signal {}", -signal),
            });
        }
        Ok(line)
    }

    /// Lets another episode have the worker.
    pub(crate) fn release(mut self) {
        self.pool.state.lock().idle.extend(self.worker.take());
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        drop(self.worker.take());
        self.pool.state.lock().free += 1;
        self.pool.released.notify_one();
    }
}

impl Worker {
    fn end(&mut self) -> Result<i32> {
        self.pid.take().map_or(Ok(0), |pid| self.server.reap(pid))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.end();
    }
}
