//! The warm parent: an interpreter that has imported numpy and forks sessions on request.

use std::io::{Read, Seek};
use std::process::Stdio;

use anyhow::Result;
use tempfile::TempDir;

use crate::contents::Contents;
use crate::filesystem::View;
use crate::fork_server::ForkServer;
use crate::interpreter::{Interpreter, bare_command, cannot_start, last_line};
use crate::landlock_rules::Rules;
use crate::settings::Isolation;
use crate::{bubblewrap, library};

const WORKER: &str = include_str!("../../python/arc_train/sandbox_worker.py");

pub(crate) struct Parent {
    pub(crate) server: ForkServer,
    /// `None` unless Landlock confines its sessions.
    pub(crate) landlock: Option<Rules>,
    /// `None` under bubblewrap, where each session mounts its own scratch folder.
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
        let (mut command, scratch_root) = if isolation == Isolation::Bubblewrap {
            (bubblewrap::command(interpreter, &view)?, None)
        } else {
            let scratch_root = tempfile::Builder::new().prefix("arc-sandbox-").tempdir()?;
            (bare_command(&interpreter.executable), Some(scratch_root))
        };
        let mut errors = tempfile::tempfile()?;
        command
            .args(["-s", "-c", WORKER, &library::as_json(&contents.modules)])
            .args(scratch_root.as_ref().map(TempDir::path))
            .stdout(Stdio::null())
            .stderr(errors.try_clone()?);
        let failed = |cause: &str| cannot_start(&interpreter.executable, cause);
        let server = ForkServer::spawn(command).map_err(|error| failed(&error.to_string()))?;
        if server.greeting::<bool>().is_err() {
            let mut text = String::new();
            let _ = errors.rewind().and_then(|()| errors.read_to_string(&mut text));
            return Err(failed(last_line(&text)));
        }
        let landlock = (isolation == Isolation::Landlock).then(|| Rules::new(view));
        Ok(Self { server, landlock, scratch_root })
    }
}
