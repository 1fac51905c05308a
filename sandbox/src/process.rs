//! The process of one session, and how a request is exchanged for a reply with it.
//!
//! Requests and replies are lines of JSON on a socket, the channel. A process that has run untrusted
//! code may do anything with its channel, so every wait and every read here is bounded.

use std::io::{ErrorKind, PipeReader, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{SendFlags, send};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::clock::Clock;
use crate::excerpt::Excerpt;
use crate::fork_server::STARTUP_TIMEOUT;
use crate::parent::Parent;
use crate::settings::SandboxSettings;
use crate::{bubblewrap, scratch};

const MEGABYTE: u64 = 1 << 20;
const MAX_REPLY_BYTES: usize = 1 << 20;
/// The most printed output that is read at once, so that a flood cannot delay the limit checks.
const MAX_OUTPUT_BYTES_PER_READ: usize = 1 << 20;
/// How often a running call's time and scratch folder are checked against their limits.
const CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// Waiting for a core does not count against the time limit. So that a call cannot wait for ever,
/// it fails when its wall-clock time reaches this multiple of the limit.
const MAX_SLOWDOWN: u32 = 50;
/// How long to wait for a process to end. Its channel closes a moment before it is seen to be dead.
const EXIT_WAIT: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Reply {
    /// The traceback, if the code raised an exception.
    pub(crate) error: Option<String>,
    /// What a called function returned.
    #[serde(default)]
    pub(crate) value: Value,
    /// A question from code that has not finished, and is waiting for our answer.
    pub(crate) ask: Option<Value>,
}

/// Why a process gave no usable reply. The process cannot be used again.
#[derive(Debug)]
pub(crate) enum Fault {
    /// The process exited or crashed, or its code closed the channel.
    ChannelClosed,
    TimedOut,
    ScratchFull,
    ReplyTooLarge,
    /// The reply is not the expected JSON, or it came before the whole request was sent.
    GarbledReply,
    /// The code called `_ask`, and the caller refused to answer.
    QuestionRefused,
}

pub(crate) struct Process {
    parent: Arc<Parent>,
    /// `None` once the process has been reaped.
    pid: Option<i32>,
    pidfd: OwnedFd,
    channel: UnixStream,
    /// The process's stdout and stderr.
    output: PipeReader,
    /// `None` under bubblewrap, where the process mounts a scratch folder of a fixed size.
    scratch: Option<TempDir>,
    max_scratch_bytes: u64,
}

impl Process {
    /// Forks a process, waits until it is confined, and sends it `setup` as its first request.
    pub(crate) fn start(
        parent: Arc<Parent>,
        settings: &SandboxSettings,
        seccomp_filter: &[u64],
        setup: &Value,
    ) -> Result<Self> {
        let mut process = Self::fork(parent, settings, seccomp_filter)?;
        // The process first reports, unasked, whether it could confine itself.
        process.startup_exchange("")?;
        process.startup_exchange(&format!("{setup}\n"))?;
        Ok(process)
    }

    fn fork(
        parent: Arc<Parent>,
        settings: &SandboxSettings,
        seccomp_filter: &[u64],
    ) -> Result<Self> {
        let scratch = parent.scratch_root.as_ref().map(tempfile::tempdir_in).transpose()?;
        let scratch_path = scratch.as_ref().map_or(Path::new(bubblewrap::SCRATCH), TempDir::path);
        let max_scratch_bytes = settings.scratch_mb.saturating_mul(MEGABYTE);
        let ruleset =
            parent.landlock.as_ref().map(|rules| rules.ruleset(scratch_path)).transpose()?;

        let (channel, child_channel) = UnixStream::pair()?;
        let (output, child_output) = std::io::pipe()?;
        channel.set_nonblocking(true)?;
        rustix::io::ioctl_fionbio(&output, true)?;

        // The `Limits` of `sandbox_worker/confinement.py`.
        let limits = json!({
            "scratch": scratch_path.to_string_lossy(),
            "mounts_scratch": scratch.is_none(),
            "memory_bytes": settings.memory_mb.saturating_mul(MEGABYTE),
            "file_bytes": max_scratch_bytes,
            "seccomp": seccomp_filter,
        });
        let mut descriptors = vec![child_channel.as_fd(), child_output.as_fd()];
        descriptors.extend(ruleset.as_ref().map(AsFd::as_fd));
        let pid = parent.server.fork(&limits, &descriptors)?;

        let pidfd = open_pidfd(pid).inspect_err(|_| {
            let _ = parent.server.reap(pid);
        })?;
        Ok(Self { parent, pid: Some(pid), pidfd, channel, output, scratch, max_scratch_bytes })
    }

    /// No untrusted code has run yet, so any failure here is an error of the sandbox.
    fn startup_exchange(&mut self, request: &str) -> Result<()> {
        let mut time_left = STARTUP_TIMEOUT;
        match self.exchange(request.as_bytes(), &mut time_left, &mut Excerpt::new(0))? {
            Ok(Reply { error: None, .. }) => Ok(()),
            Ok(Reply { error: Some(cause), .. }) => bail!("cannot confine a session: {cause}"),
            Err(fault) => {
                bail!("a session did not start ({fault:?}); `sandbox.memory_mb` may be too low")
            }
        }
    }

    /// Sends a request, waits for the reply, and subtracts the time charged from `time_left`.
    ///
    /// Between exchanges the process is suspended, so it cannot go on working after it has replied.
    pub(crate) fn exchange(
        &mut self,
        request: &[u8],
        time_left: &mut Duration,
        printed: &mut Excerpt,
    ) -> Result<Result<Reply, Fault>> {
        let mut clock = Clock::start(self.pid.unwrap_or(0));
        // Sending a signal fails only if the process is dead, which the channel then shows.
        let _ = pidfd_send_signal(&self.pidfd, Signal::CONT);
        let line = self.send_and_read_line(request, *time_left, &mut clock, printed)?;
        let _ = pidfd_send_signal(&self.pidfd, Signal::STOP);
        *time_left = time_left.saturating_sub(clock.finish());

        self.read_output(printed);
        if self.has_overfilled_scratch() {
            return Ok(Err(Fault::ScratchFull));
        }
        Ok(line.and_then(|line| serde_json::from_slice(&line).map_err(|_| Fault::GarbledReply)))
    }

    /// Kills the process, and returns its exit status or minus the signal that ended it. Fails if
    /// the parent is dead, because the parent's death and not the code then ended the process.
    pub(crate) fn end(&mut self) -> Result<i32> {
        match self.pid.take() {
            Some(pid) => self.parent.server.reap(pid),
            None => Ok(0),
        }
    }

    /// Whether the process is dead or dies within [`EXIT_WAIT`], without our killing it.
    pub(crate) fn has_died(&self) -> bool {
        let mut watched = [PollFd::new(&self.pidfd, PollFlags::IN)];
        retry_on_intr(|| poll(&mut watched, Some(&EXIT_WAIT))) == Ok(1)
    }

    /// Writes the request, collects printed output and checks the limits, until the process has
    /// written one line to its channel.
    fn send_and_read_line(
        &self,
        request: &[u8],
        time_limit: Duration,
        clock: &mut Clock,
        printed: &mut Excerpt,
    ) -> Result<Result<Vec<u8>, Fault>> {
        let started = Instant::now();
        let mut next_check = started + CHECK_INTERVAL;
        let mut unsent = request;
        let mut line = Vec::new();
        let mut output_is_open = true;
        loop {
            if !unsent.is_empty() {
                let sent_bytes = send(&self.channel, unsent, SendFlags::NOSIGNAL).unwrap_or(0);
                unsent = &unsent[sent_bytes..];
            }
            self.wait_for_activity(!unsent.is_empty(), output_is_open)?;

            output_is_open = self.read_output(printed);
            let channel_is_open = self.read_channel(&mut line);
            if line.len() > MAX_REPLY_BYTES {
                return Ok(Err(Fault::ReplyTooLarge));
            }
            if line.ends_with(b"\n") {
                return Ok(if unsent.is_empty() { Ok(line) } else { Err(Fault::GarbledReply) });
            }
            if !channel_is_open {
                return Ok(Err(Fault::ChannelClosed));
            }

            if Instant::now() > next_check {
                if let Some(fault) = self.exceeded_limit(time_limit, clock, started)? {
                    return Ok(Err(fault));
                }
                next_check = Instant::now() + CHECK_INTERVAL;
            }
        }
    }

    /// Waits until there is something to read or room to write, for at most [`CHECK_INTERVAL`].
    fn wait_for_activity(&self, has_unsent_bytes: bool, output_is_open: bool) -> Result<()> {
        let mut channel_events = PollFlags::IN;
        if has_unsent_bytes {
            channel_events |= PollFlags::OUT;
        }
        let mut watched = vec![PollFd::new(&self.channel, channel_events)];
        // Polling a closed pipe would return at once, every time.
        if output_is_open {
            watched.push(PollFd::new(&self.output, PollFlags::IN));
        }

        let timeout = Timespec::try_from(CHECK_INTERVAL)?;
        retry_on_intr(|| poll(&mut watched, Some(&timeout)))?;
        Ok(())
    }

    /// Appends what has arrived on the channel to `line`, up to one byte beyond the size limit.
    /// Returns whether more can arrive.
    fn read_channel(&self, line: &mut Vec<u8>) -> bool {
        let room = MAX_REPLY_BYTES + 1 - line.len();
        let result = (&self.channel).take(room as u64).read_to_end(line);
        result.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }

    /// Appends what the process has printed to `printed`. Returns whether more can arrive.
    fn read_output(&self, printed: &mut Excerpt) -> bool {
        let mut bytes = Vec::new();
        let result = (&self.output).take(MAX_OUTPUT_BYTES_PER_READ as u64).read_to_end(&mut bytes);
        printed.push(&bytes);
        // An open pipe that is empty gives `WouldBlock`, and a closed one gives `Ok`.
        result.is_err() || bytes.len() == MAX_OUTPUT_BYTES_PER_READ
    }

    fn exceeded_limit(
        &self,
        time_limit: Duration,
        clock: &mut Clock,
        started: Instant,
    ) -> Result<Option<Fault>> {
        if clock.charged() > time_limit {
            return Ok(Some(Fault::TimedOut));
        }
        let wall_clock_limit = MAX_SLOWDOWN * time_limit.max(Duration::from_secs(2));
        ensure!(started.elapsed() < wall_clock_limit, "the machine is too busy to run the code");
        Ok(self.has_overfilled_scratch().then_some(Fault::ScratchFull))
    }

    fn has_overfilled_scratch(&self) -> bool {
        match &self.scratch {
            Some(folder) => scratch::exceeds_limit(folder.path(), self.max_scratch_bytes),
            // The kernel enforces the size of a mounted scratch folder.
            None => false,
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.end();
    }
}

fn open_pidfd(pid: i32) -> rustix::io::Result<OwnedFd> {
    let pid = Pid::from_raw(pid).ok_or(Errno::SRCH)?;
    pidfd_open(pid, PidfdFlags::empty())
}
