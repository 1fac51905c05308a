//! The warm parent: an interpreter that has imported numpy and forks sessions on request.

use std::io::{IoSlice, Read, Seek};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rustix::io::retry_on_intr;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    AddressFamily, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, Shutdown,
    SocketFlags, SocketType, recv, sendmsg, shutdown, socketpair,
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::filesystem::View;
use crate::interpreter::{Interpreter, bare_command, cannot_start, last_line};
use crate::landlock_rules::Rules;
use crate::settings::Isolation;
use crate::{bubblewrap, library};

const WORKER: &str = include_str!("../../python/arc_train/sandbox_worker.py");

/// Long enough to import numpy from a slow network disk.
pub(crate) const PATIENCE: Duration = Duration::from_secs(120);

pub(crate) struct Parent {
    control: Mutex<(OwnedFd, Child)>,
    /// `None` unless Landlock confines its sessions.
    pub(crate) landlock: Option<Rules>,
    /// `None` under bubblewrap, where each session mounts its own scratch folder.
    pub(crate) scratch_root: Option<TempDir>,
}

impl Parent {
    pub(crate) fn start(
        interpreter: &Interpreter,
        hidden: &[PathBuf],
        isolation: Isolation,
    ) -> Result<Self> {
        let view = View::new(&interpreter.folders, hidden);
        let (mut command, scratch_root) = if isolation == Isolation::Bubblewrap {
            (bubblewrap::command(interpreter, &view)?, None)
        } else {
            let scratch_root = tempfile::Builder::new().prefix("arc-sandbox-").tempdir()?;
            (bare_command(&interpreter.executable), Some(scratch_root))
        };
        let (ours, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        set_socket_timeout(&ours, Timeout::Recv, Some(PATIENCE))?;
        let mut errors = tempfile::tempfile()?;
        let spawned = command
            .args(["-s", "-c", WORKER, &library::as_json()])
            .args(scratch_root.as_ref().map(TempDir::path))
            .stdin(theirs)
            .stdout(Stdio::null())
            .stderr(errors.try_clone()?)
            // Ctrl-C must not reach the parent. It exits when the socket closes.
            .process_group(0)
            .spawn();
        // It holds the child's end of the socket, which would keep that open after the child died.
        drop(command);
        let failed = |cause: &str| cannot_start(&interpreter.executable, cause);
        let mut child = spawned.map_err(|error| failed(&error.to_string()))?;
        if receive::<bool>(&ours).is_err() {
            let _ = child.kill();
            child.wait()?;
            let mut text = String::new();
            let _ = errors.rewind().and_then(|()| errors.read_to_string(&mut text));
            return Err(failed(last_line(&text)));
        }
        let landlock = (isolation == Isolation::Landlock).then(|| Rules::new(view));
        Ok(Self { control: Mutex::new((ours, child)), landlock, scratch_root })
    }

    pub(crate) fn is_alive(&self) -> bool {
        let mut control = self.control.lock();
        matches!(control.1.try_wait(), Ok(None))
    }

    /// Forks a session, and returns its process id.
    pub(crate) fn fork(&self, request: &Value, fds: &[BorrowedFd]) -> Result<i32> {
        self.ask(request, fds)
    }

    /// Ends a session. Returns its exit status, or minus the signal that ended it.
    pub(crate) fn reap(&self, pid: i32) -> Result<i32> {
        self.ask(&json!({"reap": pid}), &[])
    }

    fn ask(&self, request: &Value, fds: &[BorrowedFd]) -> Result<i32> {
        let mut control = self.control.lock();
        let (socket, child) = &mut *control;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut attached = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() {
            attached.push(SendAncillaryMessage::ScmRights(fds));
        }
        let request = request.to_string();
        let message = [IoSlice::new(request.as_bytes())];
        let sent = retry_on_intr(|| sendmsg(&socket, &message, &mut attached, SendFlags::NOSIGNAL));
        let reply = sent.map_err(anyhow::Error::from).and_then(|_| receive(socket));
        if reply.is_err() {
            // A late reply would be mistaken for the next one.
            let _ = shutdown(&socket, Shutdown::Both);
            let _ = child.kill().and_then(|()| child.wait());
        }
        reply.context("the sandbox's parent process has died")
    }
}

impl Drop for Parent {
    fn drop(&mut self) {
        let (socket, child) = self.control.get_mut();
        let _ = shutdown(socket, Shutdown::Both);
        let _ = child.wait();
    }
}

fn receive<T: DeserializeOwned>(socket: &OwnedFd) -> Result<T> {
    let mut message = vec![0; 1 << 16];
    let (length, _) = retry_on_intr(|| recv(socket, &mut message[..], RecvFlags::empty()))?;
    ensure!(length > 0, "it closed its socket");
    Ok(serde_json::from_slice(&message[..length])?)
}
