//! The warm parent: an interpreter that has imported numpy and forks sessions on request.

use std::io::{IoSlice, Read, Seek};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use arc_files::bad_input;
use rustix::io::retry_on_intr;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    AddressFamily, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, Shutdown,
    SocketFlags, SocketType, recv, sendmsg, shutdown, socketpair,
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::filesystem::Filesystem;

const WORKER: &str = include_str!("../../python/arc_train/sandbox_worker.py");

/// A session's whole environment. Libraries get one thread, as sessions cannot start any.
const ENVIRONMENT: [(&str, &str); 7] = [
    ("PYTHONHASHSEED", "0"),
    ("PYTHONUTF8", "1"),
    ("PYTHONUNBUFFERED", "1"),
    ("PYTHONDONTWRITEBYTECODE", "1"),
    ("OMP_NUM_THREADS", "1"),
    ("OPENBLAS_NUM_THREADS", "1"),
    ("MKL_NUM_THREADS", "1"),
];

/// Long enough to import numpy from a slow network disk.
pub(crate) const PATIENCE: Duration = Duration::from_secs(120);

pub(crate) struct Parent {
    control: Mutex<(OwnedFd, Child)>,
    pub(crate) filesystem: Filesystem,
    pub(crate) scratch_root: TempDir,
}

impl Parent {
    pub(crate) fn start(python: &Path, hidden: &[PathBuf]) -> Result<Self> {
        let failed = |cause: &str| {
            let message = format!("the sandbox cannot start {}: {cause}", python.display());
            bad_input(message, "`sandbox.python` must name Python 3.11 or later, with numpy")
        };
        let scratch_root = tempfile::Builder::new().prefix("arc-sandbox-").tempdir()?;
        let (ours, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        set_socket_timeout(&ours, Timeout::Recv, Some(PATIENCE))?;
        let mut errors = tempfile::tempfile()?;
        let mut child = Command::new(locate(python)?)
            .args(["-s", "-c", WORKER])
            .arg(scratch_root.path())
            .current_dir(scratch_root.path())
            .env_clear()
            .envs(ENVIRONMENT)
            // Where environment modules provide Python, it finds its own libraries by this.
            .envs(std::env::var_os("LD_LIBRARY_PATH").map(|path| ("LD_LIBRARY_PATH", path)))
            .stdin(theirs)
            .stdout(Stdio::null())
            .stderr(errors.try_clone()?)
            // Ctrl-C is for the trainer. The parent follows it by seeing the socket close.
            .process_group(0)
            .spawn()
            .map_err(|error| failed(&error.to_string()))?;
        let Ok(folders) = receive::<Vec<PathBuf>>(&ours) else {
            let _ = child.kill();
            child.wait()?;
            let mut text = String::new();
            let _ = errors.rewind().and_then(|()| errors.read_to_string(&mut text));
            return Err(failed(text.lines().last().unwrap_or("it did not answer")));
        };
        let filesystem = Filesystem::new(&folders, hidden);
        Ok(Self { control: Mutex::new((ours, child)), filesystem, scratch_root })
    }

    pub(crate) fn is_alive(&self) -> bool {
        let mut control = self.control.lock().unwrap_or_else(PoisonError::into_inner);
        matches!(control.1.try_wait(), Ok(None))
    }

    /// Forks a session, and returns its process id.
    pub(crate) fn fork(&self, request: &Value, fds: [BorrowedFd; 3]) -> Result<i32> {
        self.ask(request, &fds)
    }

    /// Ends a session. Returns its exit status, or minus the signal that ended it.
    pub(crate) fn reap(&self, pid: i32) -> Result<i32> {
        self.ask(&json!({"reap": pid}), &[])
    }

    fn ask(&self, request: &Value, fds: &[BorrowedFd]) -> Result<i32> {
        let mut control = self.control.lock().unwrap_or_else(PoisonError::into_inner);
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
            // A late reply would be taken for the next one.
            let _ = child.kill().and_then(|()| child.wait());
        }
        reply.context("the sandbox's parent process has died")
    }
}

impl Drop for Parent {
    fn drop(&mut self) {
        let (socket, child) = self.control.get_mut().unwrap_or_else(PoisonError::into_inner);
        let _ = shutdown(socket, Shutdown::Both);
        let _ = child.wait();
    }
}

/// The child has neither our `PATH` nor our working directory. Links stay as they are: an
/// environment's interpreter is a link, and Python finds the environment from where that stands.
fn locate(python: &Path) -> Result<PathBuf> {
    let folders = std::env::var_os("PATH").filter(|_| python.components().count() == 1);
    let mut on_path = folders.iter().flat_map(std::env::split_paths).map(|path| path.join(python));
    Ok(std::path::absolute(on_path.find(|path| path.is_file()).unwrap_or(python.to_owned()))?)
}

fn receive<T: DeserializeOwned>(socket: &OwnedFd) -> Result<T> {
    let mut message = vec![0; 1 << 16];
    let (length, _) = retry_on_intr(|| recv(socket, &mut message[..], RecvFlags::empty()))?;
    ensure!(length > 0, "it closed its socket");
    Ok(serde_json::from_slice(&message[..length])?)
}
