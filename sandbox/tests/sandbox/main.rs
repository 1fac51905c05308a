//! Real sessions, under Landlock and under bubblewrap.
#![allow(clippy::unwrap_used)]

mod guards;
mod running;
mod starting;

use std::process::Command;
use std::sync::LazyLock;

use arc_sandbox::{Isolation, Outcome, Sandbox, SandboxSettings, Session, Start};

fn has_bubblewrap() -> bool {
    arc_testkit::requires(Command::new("bwrap").arg("--version").output().is_ok(), "bubblewrap")
}

fn sandboxes() -> &'static [Sandbox] {
    static ALL: LazyLock<Vec<Sandbox>> = LazyLock::new(|| {
        let isolations = [Isolation::Landlock]
            .into_iter()
            .chain(has_bubblewrap().then_some(Isolation::Bubblewrap));
        isolations
            .map(|isolation| start(SandboxSettings { isolation, ..Default::default() }))
            .collect()
    });
    &ALL
}

/// The default settings, with the isolation of `sandbox`.
fn like(sandbox: &Sandbox) -> SandboxSettings {
    SandboxSettings { isolation: sandbox.isolation(), ..Default::default() }
}

fn start(settings: SandboxSettings) -> Sandbox {
    Sandbox::start(&settings, Default::default()).unwrap()
}

fn run(sandbox: &Sandbox, code: &str) -> Outcome {
    sandbox.session(Start::default()).run(code).unwrap()
}

fn printed(session: &mut Session, code: &str) -> String {
    let outcome = session.run(code).unwrap();
    assert!(outcome.result.is_ok(), "{outcome:?}");
    outcome.printed.trim_end().to_owned()
}
