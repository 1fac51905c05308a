//! The crate's entry point: chooses an isolation that works on this machine, and opens sessions.

use std::path::Path;

use anyhow::Result;
use arc_data::files::bad_input;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::contents::Contents;
use crate::interpreter::Interpreter;
use crate::landlock_rules;
use crate::semaphore::Semaphore;
use crate::session::{Session, Start};
use crate::settings::{Isolation, SandboxSettings};
use crate::spawner::Spawner;

const NO_ISOLATION_HINT: &str = "use Linux 5.13 or later with Landlock on, or bubblewrap with user \
    namespaces; only where the whole machine is disposable, set `sandbox.isolation = \"none\"`";

/// Opens sessions. One sandbox serves all the threads of a job.
pub struct Sandbox {
    spawner: Spawner,
    running_calls: Semaphore,
}

impl Sandbox {
    /// Starts the warm parent, and checks that a session can be confined.
    ///
    /// Sessions can read only the interpreter's and the system's libraries.
    pub fn start(settings: &SandboxSettings, contents: Contents) -> Result<Self> {
        raise_open_file_limit();
        let python = settings.python.as_deref().unwrap_or(Path::new("python3"));
        let interpreter = Interpreter::inspect(python)?;
        let isolation = choose_isolation(settings.isolation)?;

        let resolved_settings = SandboxSettings { isolation, ..settings.clone() };
        match Self::start_and_probe(resolved_settings, interpreter, contents) {
            Err(error) if isolation == Isolation::Bubblewrap => {
                let message = if settings.isolation == Isolation::Auto {
                    format!("this kernel has no Landlock, and bubblewrap fails: {error:#}")
                } else {
                    format!("bubblewrap fails: {error:#}")
                };
                Err(bad_input(message, NO_ISOLATION_HINT))
            }
            result => result,
        }
    }

    /// Forks one session and ends it again, so that an isolation that does not work fails early.
    fn start_and_probe(
        settings: SandboxSettings,
        interpreter: Interpreter,
        contents: Contents,
    ) -> Result<Self> {
        let spawner = Spawner::start(settings, interpreter, contents)?;
        spawner.spawn(&serde_json::to_value(Start::default())?)?;
        Ok(Self { spawner, running_calls: Semaphore::with_one_permit_per_core() })
    }

    /// What confines the sessions. Never [`Isolation::Auto`].
    pub fn isolation(&self) -> Isolation {
        self.spawner.settings.isolation
    }

    /// Opens a session. Its process is forked on the first call, and ends when it is dropped.
    pub fn session(&self, start: Start) -> Session<'_> {
        Session::new(&self.spawner, &self.running_calls, start)
    }
}

/// Each open session holds three of our descriptors, and the usual soft limit is only 1,024.
fn raise_open_file_limit() {
    let hard_limit = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: hard_limit, maximum: hard_limit });
}

fn choose_isolation(requested: Isolation) -> Result<Isolation> {
    let has_landlock = landlock_rules::is_available();
    match requested {
        Isolation::Auto if has_landlock => Ok(Isolation::Landlock),
        Isolation::Auto => Ok(Isolation::Bubblewrap),
        Isolation::Landlock if !has_landlock => {
            Err(bad_input("this kernel has no Landlock", NO_ISOLATION_HINT))
        }
        _ => Ok(requested),
    }
}
