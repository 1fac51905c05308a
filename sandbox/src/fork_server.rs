//! The client of a fork server: a Python process that does its slow imports once, and then forks a
//! child on each request. The sandbox's sessions and the environment workers both start this way.
//!
//! `python/arc_train/fork_server.py` is the server, and describes the messages.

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
pub(crate) const STARTUP_TIMEOUT: Duration = Duration::from_secs(120);

/// These two limits equal those of `fork_server.py`.
const MAX_MESSAGE_BYTES: usize = 1 << 16;
const MAX_DESCRIPTORS: usize = 3;

/// A running fork server. Dropping it ends the server and all of its children.
pub struct ForkServer(Mutex<Connection>);

struct Connection {
    socket: OwnedFd,
    process: Child,
}

impl ForkServer {
    /// Runs `command` with the control socket as its stdin. The server gets its own process group,
    /// so Ctrl-C does not reach it: it must exit when the socket closes.
    pub fn spawn(mut command: Command) -> io::Result<Self> {
        let (socket, server_socket) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        set_socket_timeout(&socket, Timeout::Recv, Some(STARTUP_TIMEOUT))?;
        let process = command.stdin(server_socket).process_group(0).spawn()?;
        Ok(Self(Mutex::new(Connection { socket, process })))
    }

    /// Waits for the server's first message, which it sends when its imports are done.
    pub fn greeting<T: DeserializeOwned>(&self) -> Result<T> {
        let mut connection = self.0.lock();
        connection.receive().inspect_err(|_| connection.kill())
    }

    pub fn is_alive(&self) -> bool {
        matches!(self.0.lock().process.try_wait(), Ok(None))
    }

    /// Forks a child that gets `arguments` and up to three descriptors. Returns its process id.
    pub fn fork(&self, arguments: &Value, descriptors: &[BorrowedFd]) -> Result<i32> {
        self.request(&json!({"fork": arguments}), descriptors)
    }

    /// Kills a child and its process group. Returns the child's exit status, or minus the number of
    /// the signal that ended it.
    pub fn reap(&self, pid: i32) -> Result<i32> {
        self.request(&json!({"reap": pid}), &[])
    }

    fn request(&self, request: &Value, descriptors: &[BorrowedFd]) -> Result<i32> {
        let message = request.to_string();
        let mut connection = self.0.lock();
        let reply = connection.send(&message, descriptors).and_then(|()| connection.receive());
        if reply.is_err() {
            // A late reply would be mistaken for the reply to the next request.
            connection.kill();
        }
        reply.context("the parent of the Python processes has died")
    }
}

impl Connection {
    fn send(&self, message: &str, descriptors: &[BorrowedFd]) -> Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut attachments = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            attachments.push(SendAncillaryMessage::ScmRights(descriptors));
        }

        let parts = [IoSlice::new(message.as_bytes())];
        retry_on_intr(|| sendmsg(&self.socket, &parts, &mut attachments, SendFlags::NOSIGNAL))?;
        Ok(())
    }

    fn receive<T: DeserializeOwned>(&self) -> Result<T> {
        let mut message = vec![0; MAX_MESSAGE_BYTES];
        let (length, _) =
            retry_on_intr(|| recv(&self.socket, &mut message[..], RecvFlags::empty()))?;
        ensure!(length > 0, "it closed its socket");
        Ok(serde_json::from_slice(&message[..length])?)
    }

    fn kill(&mut self) {
        let _ = shutdown(&self.socket, Shutdown::Both);
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

impl Drop for Connection {
    /// Closing the socket tells the server to end its children and exit.
    fn drop(&mut self) {
        let _ = shutdown(&self.socket, Shutdown::Both);
        let _ = self.process.wait();
    }
}
