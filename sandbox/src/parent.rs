//! Starts the warm parent: the fork server that has imported numpy, and forks the sessions.

use std::io::{Read, Seek};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::Result;
use serde::de::IgnoredAny;
use tempfile::TempDir;

use crate::contents::Contents;
use crate::fork_server::ForkServer;
use crate::interpreter::{Interpreter, bare_command, cannot_start, last_error_line};
use crate::landlock_rules::Rules;
use crate::settings::Isolation;
use crate::view::View;
use crate::{bubblewrap, embedded_python};

pub(crate) struct Parent {
    pub(crate) server: ForkServer,
    /// `None` unless Landlock confines the sessions.
    pub(crate) landlock: Option<Rules>,
    /// The folder that holds the sessions' scratch folders. `None` under bubblewrap, where each
    /// session mounts its own.
    pub(crate) scratch_root: Option<TempDir>,
}

impl Parent {
    pub(crate) fn start(
        interpreter: &Interpreter,
        contents: &Contents,
        isolation: Isolation,
    ) -> Result<Self> {
        let mut hidden = contents.hidden.clone();
        for package in &contents.hidden_packages {
            hidden.extend(interpreter.folders.iter().map(|folder| folder.join(package)));
        }
        let view = View::new(&interpreter.folders, &hidden);

        let mut command;
        let mut scratch_root = None;
        if isolation == Isolation::Bubblewrap {
            command = bubblewrap::command(interpreter, &view)?;
        } else {
            command = bare_command(&interpreter.executable);
            scratch_root = Some(tempfile::Builder::new().prefix("arc-sandbox-").tempdir()?);
        }
        command.args(["-s", "-c", embedded_python::BOOTSTRAP]);
        command.arg(embedded_python::modules_as_json(&contents.modules));
        command.args(scratch_root.as_ref().map(TempDir::path));

        let server = start_server(command, &interpreter.executable)?;
        let landlock = (isolation == Isolation::Landlock).then(|| Rules::new(&view));
        Ok(Self { server, landlock, scratch_root })
    }
}

/// Waits until the server is ready. If it exits instead, the error quotes its stderr.
fn start_server(mut command: Command, python: &Path) -> Result<ForkServer> {
    let mut stderr_file = tempfile::tempfile()?;
    command.stdout(Stdio::null()).stderr(stderr_file.try_clone()?);

    let server =
        ForkServer::spawn(command).map_err(|error| cannot_start(python, &error.to_string()))?;
    if server.greeting::<IgnoredAny>().is_err() {
        let mut stderr = String::new();
        let _ = stderr_file.rewind().and_then(|()| stderr_file.read_to_string(&mut stderr));
        return Err(cannot_start(python, last_error_line(&stderr)));
    }
    Ok(server)
}
