//! One confined process, and the exchange of a request for a reply with it. Once it has run
//! foreign code it may do anything with its channel, so every wait and every read is bounded.

use std::io::{ErrorKind, PipeReader, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{SendFlags, send};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::bubblewrap;
use crate::clock::Clock;
use crate::excerpt::Excerpt;
use crate::filesystem::is_over;
use crate::fork_server::PATIENCE;
use crate::parent::Parent;
use crate::settings::SandboxSettings;

const MAX_REPLY_BYTES: usize = 1 << 20;
/// How often a running call's scratch folder is measured.
const TICK: Duration = Duration::from_millis(50);
/// A call that has had no time to reach its limit within so many times that limit is given up.
const SLOWEST: u32 = 50;
/// A process's channel closes a moment before it is seen to have ended.
const DYING: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Reply {
    pub(crate) error: Option<String>,
    #[serde(default)]
    pub(crate) value: Value,
    /// The code has not finished, and waits for our answer to this.
    pub(crate) ask: Option<Value>,
}

/// Why a process gave no reply and cannot be used again.
#[derive(Debug)]
pub(crate) enum Loss {
    Ended,
    TimedOut,
    ScratchFull,
    ReplyTooLarge,
    Garbled,
    /// It asked what it may not.
    Refused,
}

pub(crate) struct Process {
    parent: Arc<Parent>,
    /// `None` once it has been reaped.
    pid: Option<i32>,
    pidfd: OwnedFd,
    channel: UnixStream,
    output: PipeReader,
    scratch: Option<TempDir>,
    scratch_bytes: u64,
}

impl Process {
    /// Forks, and waits until the child is confined and has taken `setup`.
    pub(crate) fn start(
        parent: Arc<Parent>,
        settings: &SandboxSettings,
        seccomp: &[u64],
        setup: &Value,
    ) -> Result<Self> {
        let scratch = parent.scratch_root.as_ref().map(tempfile::tempdir_in).transpose()?;
        let folder = scratch.as_ref().map_or(Path::new(bubblewrap::SCRATCH), TempDir::path);
        let scratch_bytes = settings.scratch_mb.saturating_mul(1 << 20);
        let ruleset = parent.landlock.as_ref().map(|rules| rules.ruleset(folder)).transpose()?;
        let (channel, their_channel) = UnixStream::pair()?;
        let (output, their_output) = std::io::pipe()?;
        channel.set_nonblocking(true)?;
        rustix::io::ioctl_fionbio(&output, true)?;
        let request = json!({
            "scratch": folder.to_string_lossy(),
            "mounts_scratch": scratch.is_none(),
            "memory_bytes": settings.memory_mb.saturating_mul(1 << 20),
            "file_bytes": scratch_bytes,
            "seccomp": seccomp,
        });
        let mut fds = vec![their_channel.as_fd(), their_output.as_fd()];
        fds.extend(ruleset.as_ref().map(AsFd::as_fd));
        let pid = parent.server.fork(&request, &fds)?;
        drop((their_channel, their_output));
        let pidfd = Pid::from_raw(pid).ok_or(rustix::io::Errno::SRCH);
        let pidfd =
            pidfd.and_then(|pid| pidfd_open(pid, PidfdFlags::empty())).inspect_err(|_| {
                let _ = parent.server.reap(pid);
            })?;
        let mut process =
            Self { parent, pid: Some(pid), pidfd, channel, output, scratch, scratch_bytes };
        // The child first reports whether it could be confined.
        for request in [String::new(), format!("{setup}\n")] {
            match process.exchange(request.as_bytes(), &mut { PATIENCE }, &mut Excerpt::new(0))? {
                Ok(Reply { error: None, .. }) => {}
                Ok(Reply { error: Some(cause), .. }) => bail!("cannot confine a session: {cause}"),
                Err(loss) => {
                    bail!("a session did not start ({loss:?}); is `sandbox.memory_mb` low?")
                }
            }
        }
        Ok(process)
    }

    /// Sends a request and waits for the reply. Outside this call the process is stopped, so it
    /// cannot go on working after it has replied. What it is charged is taken from `left`.
    pub(crate) fn exchange(
        &mut self,
        request: &[u8],
        left: &mut Duration,
        printed: &mut Excerpt,
    ) -> Result<Result<Reply, Loss>> {
        let mut clock = Clock::start(self.pid.unwrap_or(0));
        // These fail only if it is dead, which the channel then shows.
        let _ = pidfd_send_signal(&self.pidfd, Signal::CONT);
        let line = self.converse(request, (*left, &mut clock), printed)?;
        let _ = pidfd_send_signal(&self.pidfd, Signal::STOP);
        *left = left.saturating_sub(clock.finish());
        self.read_output(printed);
        if self.has_written_too_much() {
            return Ok(Err(Loss::ScratchFull));
        }
        Ok(line.and_then(|line| serde_json::from_slice(&line).map_err(|_| Loss::Garbled)))
    }

    /// Ends the process. Fails if the parent is dead, since its death and not the code was then
    /// what ended this one.
    pub(crate) fn end(&mut self) -> Result<i32> {
        self.pid.take().map_or(Ok(0), |pid| self.parent.server.reap(pid))
    }

    /// Whether it ends before [`Process::end`] kills it.
    pub(crate) fn has_died(&self) -> bool {
        let mut wait = [PollFd::new(&self.pidfd, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut wait, Some(&DYING))) == Ok(1)
    }

    fn converse(
        &mut self,
        mut unsent: &[u8],
        (limit, clock): (Duration, &mut Clock),
        printed: &mut Excerpt,
    ) -> Result<Result<Vec<u8>, Loss>> {
        let mut line = Vec::new();
        let mut output_is_open = true;
        let started = Instant::now();
        let mut next_measure = started + TICK;
        loop {
            if !unsent.is_empty() {
                unsent = &unsent[send(&self.channel, unsent, SendFlags::NOSIGNAL).unwrap_or(0)..];
            }
            let sending = if unsent.is_empty() { PollFlags::empty() } else { PollFlags::OUT };
            let mut waits = vec![PollFd::new(&self.channel, PollFlags::IN | sending)];
            waits.extend(output_is_open.then(|| PollFd::new(&self.output, PollFlags::IN)));
            let tick = Timespec::try_from(TICK)?;
            rustix::io::retry_on_intr(|| poll(&mut waits, Some(&tick)))?;

            output_is_open = self.read_output(printed);
            let room = MAX_REPLY_BYTES + 1 - line.len();
            let read = (&self.channel).take(room as u64).read_to_end(&mut line);
            if line.len() > MAX_REPLY_BYTES {
                return Ok(Err(Loss::ReplyTooLarge));
            }
            if line.ends_with(b"\n") {
                return Ok(if unsent.is_empty() { Ok(line) } else { Err(Loss::Garbled) });
            }
            if !read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
                return Ok(Err(Loss::Ended));
            }
            if Instant::now() > next_measure {
                if clock.charged() > limit {
                    return Ok(Err(Loss::TimedOut));
                }
                ensure!(
                    started.elapsed() < SLOWEST * limit.max(Duration::from_secs(2)),
                    "the machine is too busy to run the code"
                );
                if self.has_written_too_much() {
                    return Ok(Err(Loss::ScratchFull));
                }
                next_measure = Instant::now() + TICK;
            }
        }
    }

    /// A mounted scratch folder has a size, and cannot be overfilled.
    fn has_written_too_much(&self) -> bool {
        self.scratch.as_ref().is_some_and(|scratch| is_over(scratch.path(), self.scratch_bytes))
    }

    /// Takes what has been printed, a bounded amount at a time. False once the pipe is closed.
    fn read_output(&mut self, printed: &mut Excerpt) -> bool {
        const MOST: usize = 1 << 20;
        let mut bytes = Vec::new();
        let read = (&self.output).take(MOST as u64).read_to_end(&mut bytes);
        printed.push(&bytes);
        read.is_err() || bytes.len() == MOST
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.end();
    }
}
