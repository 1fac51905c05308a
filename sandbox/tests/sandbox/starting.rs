//! Which isolation and which interpreter a sandbox gets.

use std::fs;
use std::process::Command;

use arc_sandbox::{Isolation, Sandbox, SandboxSettings};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::{has_bubblewrap, like, run, sandboxes, start};

/// Runs `test` on a thread for which, as for its children, the kernel lacks these calls.
fn without(calls: &[i64], test: impl FnOnce() + Send) {
    let rules = calls.iter().map(|&call| (call, Vec::new())).collect();
    let (missing, architecture) =
        (SeccompAction::Errno(libc::ENOSYS as u32), std::env::consts::ARCH);
    let filter =
        SeccompFilter::new(rules, SeccompAction::Allow, missing, architecture.try_into().unwrap());
    let program: BpfProgram = filter.unwrap().try_into().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            seccompiler::apply_filter(&program).unwrap();
            test();
        });
    });
}

#[test]
fn a_kernel_without_landlock_gets_bubblewrap() {
    assert_eq!(start(SandboxSettings::default()).isolation(), Isolation::Landlock);
    if has_bubblewrap() {
        without(&[libc::SYS_landlock_create_ruleset], || {
            let sandbox = start(SandboxSettings::default());
            assert_eq!(sandbox.isolation(), Isolation::Bubblewrap);
            assert_eq!(run(&sandbox, "6 * 7").printed, "42\n");
        });
    }
}

#[test]
fn with_neither_nothing_runs_until_isolation_is_turned_off_by_name() {
    without(&[libc::SYS_landlock_create_ruleset, libc::SYS_mount, libc::SYS_pivot_root], || {
        let error = Sandbox::start(&SandboxSettings::default(), Default::default()).err().unwrap();
        assert!(error.to_string().contains("no Landlock, and bubblewrap fails"), "{error}");

        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "open").unwrap();
        let sandbox = start(SandboxSettings { isolation: Isolation::None, ..Default::default() });
        assert_eq!(run(&sandbox, &format!("open({:?}).read()", file.path())).printed, "'open'\n");
    });
}

#[test]
fn a_users_own_interpreter_brings_its_packages_but_not_its_arckit() {
    let folder = tempfile::tempdir().unwrap();
    let made =
        Command::new("python3").args(["-m", "venv", "--without-pip"]).arg(folder.path()).status();
    assert!(made.unwrap().success());
    let library = fs::read_dir(folder.path().join("lib")).unwrap().next().unwrap().unwrap().path();
    let (own, ours) = (
        library.join("site-packages"),
        arc_testkit::arckit_data().join("../..").canonicalize().unwrap(),
    );
    fs::write(own.join("numpy.pth"), ours.to_str().unwrap()).unwrap();
    fs::write(own.join("extra.py"), "value = 42").unwrap();
    fs::create_dir(own.join("arckit")).unwrap();
    fs::write(own.join("arckit/answers.json"), "[]").unwrap();
    for sandbox in sandboxes() {
        assert!(run(sandbox, "import extra").result.is_err());
        let python = Some(folder.path().join("bin/python"));
        let sandbox = start(SandboxSettings { python, ..like(sandbox) });
        assert_eq!(run(&sandbox, "import extra; extra.value").printed, "42\n");
        assert!(
            run(&sandbox, &format!("open({:?})", own.join("arckit/answers.json"))).result.is_err()
        );
    }
}

#[test]
fn an_interpreter_that_does_not_start_is_named() {
    let settings = SandboxSettings { python: Some("no-such-python".into()), ..Default::default() };
    let error = Sandbox::start(&settings, Default::default()).err().unwrap();
    assert!(error.to_string().contains("cannot start no-such-python"));
}

#[test]
fn sessions_are_forked_from_one_parent_that_has_imported_numpy() {
    for sandbox in sandboxes() {
        let ask = || run(sandbox, "import os, sys; 'numpy' in sys.modules, os.getppid()").printed;
        assert!(ask().starts_with("(True, "));
        assert_eq!(ask(), ask());
    }
}
