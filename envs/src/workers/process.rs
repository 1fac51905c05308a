//! One worker process: how it is started, and how a request is exchanged for a reply with it.
//!
//! Each request and each reply is one line of JSON on a socket.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use arc_data::files::{MAX_RECORD_BYTES, bad_input};
use arc_sandbox::ForkServer;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

/// How often a waiting thread checks whether it should give up.
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Forks workers from a fork server, and restarts the server if it has died.
pub(crate) struct Launcher {
    command: ServerCommand,
    server: Arc<ForkServer>,
}

struct ServerCommand {
    python: PathBuf,
    /// JSON that names the code to import. It is the argument of `python -m arc_train.envs`.
    code: String,
    /// The config section that names the code, for error messages.
    section: String,
}

/// A worker's process, which is killed when this is dropped.
pub(crate) struct Worker {
    socket: BufReader<UnixStream>,
    server: Arc<ForkServer>,
    /// `None` once the process has been reaped.
    pid: Option<i32>,
}

/// An exception that the user's code raised. The worker is still usable after one.
pub(crate) struct Exception {
    pub(crate) cause: String,
    hint: String,
    /// The exception is of a kind that an outage raises, and not of a kind that points to a bug.
    pub(crate) may_be_outage: bool,
}

/// The keys that a reply has in place of its result, if the user's code raised an exception.
#[derive(Deserialize)]
struct ErrorKeys {
    /// The cause and the hint.
    error: Option<(String, String)>,
    #[serde(default)]
    may_pass: bool,
}

impl Launcher {
    /// Starts the fork server, in a `python` that has `arc_train`. Fails if the modules that `code`
    /// names cannot be imported.
    pub(crate) fn start(python: &Path, code: &Value, section: &str) -> Result<Self> {
        let command = ServerCommand {
            python: python.to_owned(),
            code: code.to_string(),
            section: section.to_owned(),
        };
        let server = command.run()?;
        Ok(Self { command, server })
    }

    /// `write_timeout` bounds the wait for the worker to read a request.
    pub(crate) fn fork(&mut self, write_timeout: Option<Duration>) -> Result<Worker> {
        if !self.server.is_alive() {
            self.server = self.command.run()?;
        }

        let (socket, worker_socket) = UnixStream::pair()?;
        socket.set_read_timeout(Some(POLL_INTERVAL))?;
        socket.set_write_timeout(write_timeout)?;
        let pid = self.server.fork(&json!({}), &[worker_socket.as_fd()])?;
        Ok(Worker {
            socket: BufReader::new(socket),
            server: Arc::clone(&self.server),
            pid: Some(pid),
        })
    }
}

impl ServerCommand {
    fn run(&self) -> Result<Arc<ForkServer>> {
        let mut command = Command::new(&self.python);
        command.args(["-P", "-u", "-m", "arc_train.envs", &self.code]);
        // What the user's code prints must not mix with the data on stdout.
        command.stdout(std::io::stderr());
        let server = ForkServer::spawn(command)
            .with_context(|| format!("cannot start {}", self.python.display()))?;

        let greeting: ErrorKeys = server.greeting().map_err(|_| {
            let message =
                format!("importing the code of `[{}]` ended Python, or took minutes", self.section);
            bad_input(message, "import it by hand to see why; slow work belongs in `__init__`")
        })?;
        match greeting.into_exception() {
            Some(exception) => Err(exception.into_error()),
            None => Ok(Arc::new(server)),
        }
    }
}

impl Worker {
    /// Sends a request, and returns its result or the exception that it raised. `what` names the
    /// request in error messages.
    ///
    /// `check` is called every [`POLL_INTERVAL`], and ends the wait by returning an error. After any
    /// outer `Err` the worker must not get another request, since a reply may still be on its way.
    pub(crate) fn call<T: DeserializeOwned>(
        &mut self,
        what: &str,
        request: &Value,
        check: impl Fn() -> Result<()>,
    ) -> Result<Result<T, Exception>> {
        let is_sent = self.socket.get_ref().write_all(format!("{request}\n").as_bytes()).is_ok();
        let reply = if is_sent { self.read_line(what, check)? } else { None };

        let Some(reply) = reply else {
            let status = self.end()?;
            if status < 0 {
                bail!("the process of {what} was ended by signal {}", -status);
            }
            bail!("{what} ended its process with status {status}");
        };

        match serde_json::from_slice::<ErrorKeys>(&reply)?.into_exception() {
            Some(exception) => Ok(Err(exception)),
            None => Ok(Ok(serde_json::from_slice(&reply)?)),
        }
    }

    /// Returns `None` if the socket closes before the line is complete.
    fn read_line(&mut self, what: &str, check: impl Fn() -> Result<()>) -> Result<Option<Vec<u8>>> {
        let mut line = Vec::new();
        while !line.ends_with(b"\n") {
            check()?;
            let room = MAX_RECORD_BYTES.saturating_sub(line.len());
            ensure!(room > 0, "{what} gave more than {} MiB", MAX_RECORD_BYTES >> 20);

            let result = self.socket.by_ref().take(room as u64).read_until(b'\n', &mut line);
            let is_open = match result {
                Ok(bytes_read) => bytes_read > 0,
                Err(error) => matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut),
            };
            if !is_open {
                return Ok(None);
            }
        }
        Ok(Some(line))
    }

    /// Kills the process, and returns its exit status or minus the signal that ended it.
    fn end(&mut self) -> Result<i32> {
        match self.pid.take() {
            Some(pid) => self.server.reap(pid),
            None => Ok(0),
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.end();
    }
}

impl Exception {
    pub(crate) fn into_error(self) -> anyhow::Error {
        bad_input(self.cause, self.hint)
    }
}

impl ErrorKeys {
    fn into_exception(self) -> Option<Exception> {
        let (cause, hint) = self.error?;
        Some(Exception { cause, hint, may_be_outage: self.may_pass })
    }
}
