//! Makes the processes of a sandbox's sessions, and replaces the warm parent if it has died.

use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use serde_json::Value;

use crate::contents::Contents;
use crate::interpreter::Interpreter;
use crate::parent::Parent;
use crate::process::Process;
use crate::settings::{Isolation, SandboxSettings};
use crate::syscalls;

pub(crate) struct Spawner {
    /// `isolation` is never [`Isolation::Auto`] here.
    pub(crate) settings: SandboxSettings,
    interpreter: Interpreter,
    contents: Contents,
    /// Empty if isolation is off.
    seccomp_filter: Vec<u64>,
    parent: Mutex<Arc<Parent>>,
}

impl Spawner {
    pub(crate) fn start(
        settings: SandboxSettings,
        interpreter: Interpreter,
        contents: Contents,
    ) -> Result<Self> {
        let parent = Parent::start(&interpreter, &contents, settings.isolation)?;
        let is_confined = settings.isolation != Isolation::None;
        let seccomp_filter = if is_confined { syscalls::filter()? } else { Vec::new() };
        let parent = Mutex::new(Arc::new(parent));
        Ok(Self { settings, interpreter, contents, seccomp_filter, parent })
    }

    /// Forks a confined process. `setup` is its first request, which sets its variables and seed.
    pub(crate) fn spawn(&self, setup: &Value) -> Result<Process> {
        Process::start(self.living_parent()?, &self.settings, &self.seccomp_filter, setup)
    }

    fn living_parent(&self) -> Result<Arc<Parent>> {
        let mut parent = self.parent.lock();
        if !parent.server.is_alive() {
            let isolation = self.settings.isolation;
            *parent = Arc::new(Parent::start(&self.interpreter, &self.contents, isolation)?);
        }
        Ok(Arc::clone(&parent))
    }
}
