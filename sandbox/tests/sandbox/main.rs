//! Tests of real sessions, under Landlock and under bubblewrap. This file has their shared helpers.
#![allow(clippy::unwrap_used)]

mod guards;
mod running;
mod starting;

use std::process::Command;
use std::sync::LazyLock;

use arc_sandbox::{CallOutcome, Contents, Isolation, Sandbox, SandboxSettings, Session, Start};

fn has_bubblewrap() -> bool {
    let is_installed = Command::new("bwrap").arg("--version").output().is_ok();
    arc_testkit::requires(is_installed, "bubblewrap")
}

/// One sandbox for each kind of isolation, shared by all tests.
fn sandboxes() -> &'static [Sandbox] {
    static SANDBOXES: LazyLock<Vec<Sandbox>> = LazyLock::new(|| {
        let mut sandboxes = vec![start(settings_with(Isolation::Landlock))];
        if has_bubblewrap() {
            sandboxes.push(start(settings_with(Isolation::Bubblewrap)));
        }
        sandboxes
    });
    &SANDBOXES
}

fn settings_with(isolation: Isolation) -> SandboxSettings {
    SandboxSettings { isolation, ..SandboxSettings::default() }
}

fn start(settings: SandboxSettings) -> Sandbox {
    Sandbox::start(&settings, Contents::default()).unwrap()
}

/// Runs one cell in a new session.
fn run(sandbox: &Sandbox, code: &str) -> CallOutcome {
    sandbox.session(Start::default()).run(code).unwrap()
}

/// Runs a cell that must succeed, and returns its output without the final newline.
fn printed(session: &mut Session, code: &str) -> String {
    let outcome = session.run(code).unwrap();
    assert!(outcome.result.is_ok(), "{outcome:?}");
    outcome.printed.trim_end().to_owned()
}
