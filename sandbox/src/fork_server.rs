//! A Python process that forks others on request, so that they start with its imports done. Each
//! request and reply is a message of JSON on the socket that is its stdin.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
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

/// Long enough to import numpy or torch from a slow network disk.
pub(crate) const PATIENCE: Duration = Duration::from_secs(120);

pub struct ForkServer(Mutex<(OwnedFd, Child)>);

impl ForkServer {
    /// The process must exit when its socket closes, as Ctrl-C does not reach it.
    pub fn spawn(mut command: Command) -> io::Result<Self> {
        let (ours, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        set_socket_timeout(&ours, Timeout::Recv, Some(PATIENCE))?;
        let child = command.stdin(theirs).process_group(0).spawn()?;
        Ok(Self(Mutex::new((ours, child))))
    }

    /// Waits for the message with which it says that it is ready.
    pub fn greeting<T: DeserializeOwned>(&self) -> Result<T> {
        self.exchange(|_| Ok(0))
    }

    pub fn is_alive(&self) -> bool {
        matches!(self.0.lock().1.try_wait(), Ok(None))
    }

    /// Forks a process that gets up to three descriptors, and returns its id.
    pub fn fork(&self, request: &Value, fds: &[BorrowedFd]) -> Result<i32> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut attached = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() {
            attached.push(SendAncillaryMessage::ScmRights(fds));
        }
        let request = request.to_string();
        let message = [IoSlice::new(request.as_bytes())];
        self.exchange(|socket| sendmsg(socket, &message, &mut attached, SendFlags::NOSIGNAL))
            .context("the parent of the Python processes has died")
    }

    /// Ends a process. Returns its exit status, or minus the signal that ended it.
    pub fn reap(&self, pid: i32) -> Result<i32> {
        self.fork(&json!({"reap": pid}), &[])
    }

    fn exchange<T: DeserializeOwned>(
        &self,
        mut send: impl FnMut(&OwnedFd) -> rustix::io::Result<usize>,
    ) -> Result<T> {
        let (socket, child) = &mut *self.0.lock();
        let sent = retry_on_intr(|| send(socket));
        let reply = sent.map_err(anyhow::Error::from).and_then(|_| receive(socket));
        if reply.is_err() {
            // A late reply would be mistaken for the next one.
            let _ = shutdown(&socket, Shutdown::Both);
            let _ = child.kill().and_then(|()| child.wait());
        }
        reply
    }
}

impl Drop for ForkServer {
    fn drop(&mut self) {
        let (socket, child) = self.0.get_mut();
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
