//! Keeps server processes running: restarts a server that dies, and stops all servers at the end.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use arc_data::files::{bad_input, failure};
use rustix::process::{Pid, Signal, kill_process_group, set_parent_process_death_signal};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long the servers have between SIGTERM and SIGKILL.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_RESTARTS: usize = 5;

/// A handle to the thread that owns the processes. Dropping the handle stops them.
pub(super) struct Supervisor {
    first_death: Arc<OnceLock<Death>>,
    /// Dropping this sender tells the thread to stop.
    stop: Option<Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

/// How a server has ended.
struct Death {
    message: String,
    log: PathBuf,
}

impl Supervisor {
    /// Returns once all `processes` have been spawned. If any spawn fails, the rest are killed.
    pub(super) fn start(mut processes: Vec<ServerProcess>) -> Result<Self> {
        let first_death = Arc::new(OnceLock::new());
        let (spawned_sender, spawned_receiver) = channel();
        let (stop_sender, stop_receiver) = channel();

        // Linux sends the parent-death signal when the forking thread ends. So the processes are
        // spawned on the thread that stays to watch them.
        let death_record = Arc::clone(&first_death);
        let thread = std::thread::spawn(move || {
            if let Err(error) = processes.iter_mut().try_for_each(ServerProcess::spawn) {
                drop(processes);
                let _ = spawned_sender.send(Err(error));
                return;
            }
            let _ = spawned_sender.send(Ok(()));

            restart_until_stopped(&mut processes, &stop_receiver, &death_record);
            shut_down(processes);
        });

        spawned_receiver.recv()??;
        Ok(Self { first_death, stop: Some(stop_sender), thread: Some(thread) })
    }

    /// Fails if any server has died since the start.
    pub(super) fn check(&self) -> Result<()> {
        let Some(death) = self.first_death.get() else { return Ok(()) };
        Err(failure(&death.message, format!("its log is {}", death.log.display())))
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        drop(self.stop.take());
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

fn restart_until_stopped(
    processes: &mut [ServerProcess],
    stop: &Receiver<()>,
    first_death: &OnceLock<Death>,
) {
    while stop.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
        for process in processes.iter_mut() {
            let Some(status) = process.exit_status() else { continue };
            let _ = first_death.set(Death {
                message: format!("a server has ended ({status}): {}", last_line(&process.log)),
                log: process.log.clone(),
            });

            // The dead server's workers may still be running.
            process.kill();
            if process.starts <= MAX_RESTARTS {
                let _ = process.spawn();
            }
        }
    }
}

/// Asks the servers to end, and waits for them. Dropping `processes` then kills what remains.
fn shut_down(mut processes: Vec<ServerProcess>) {
    for process in &processes {
        process.signal(Signal::TERM);
    }

    let started = Instant::now();
    while processes.iter_mut().any(ServerProcess::is_running)
        && started.elapsed() < SHUTDOWN_TIMEOUT
    {
        std::thread::sleep(POLL_INTERVAL);
    }
}

fn last_line(log: &Path) -> String {
    let bytes = std::fs::read(log).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    text.trim_end().lines().last().unwrap_or_default().to_owned()
}

/// A server's command, and its process while it runs. Dropping this value kills the process.
pub(super) struct ServerProcess {
    command: Command,
    /// The file to which stdout and stderr are appended.
    log: PathBuf,
    child: Option<Child>,
    starts: usize,
}

impl ServerProcess {
    /// Prepares `command` to run in a process group of its own, and to get SIGTERM if we die.
    pub(super) fn new(mut command: Command, log: PathBuf) -> Self {
        // SAFETY: the closure makes one system call, and touches no memory of the parent's.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?)) };
        command.stdin(Stdio::null()).process_group(0);
        Self { command, log, child: None, starts: 0 }
    }

    fn spawn(&mut self) -> Result<()> {
        let log = File::options().create(true).append(true).open(&self.log);
        let log = log.with_context(|| format!("cannot write {}", self.log.display()))?;
        self.command.stdout(log.try_clone()?).stderr(log);

        let child = self.command.spawn().map_err(|error| {
            bad_input(
                format!("cannot start `{}`: {error}", self.command.get_program().display()),
                "install the server in an environment of its own and name it in `servers.command`, \
                 or give `servers.urls`, or set `servers.api` to \"none\"",
            )
        })?;
        self.child = Some(child);
        self.starts += 1;
        Ok(())
    }

    /// `Some` if the process has ended and has not been cleaned up by [`Self::kill`] yet.
    fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.as_mut()?.try_wait().ok()?
    }

    fn is_running(&mut self) -> bool {
        self.child.as_mut().is_some_and(|child| matches!(child.try_wait(), Ok(None)))
    }

    /// Signals the whole process group, which includes the inference engine's workers.
    fn signal(&self, signal: Signal) {
        if let Some(child) = &self.child {
            let _ = kill_process_group(Pid::from_child(child), signal);
        }
    }

    fn kill(&mut self) {
        self.signal(Signal::KILL);
        if let Some(mut child) = self.child.take() {
            let _ = child.wait();
        }
    }
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        self.kill();
    }
}
