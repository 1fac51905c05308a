//! Which isolation and which interpreter a sandbox gets.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use arc_sandbox::{Contents, Isolation, Sandbox, SandboxSettings};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::{has_bubblewrap, run, sandboxes, settings_with, start};

/// Runs `test` as if the kernel lacked these system calls. A seccomp filter makes them fail for the
/// test's own thread and for the processes that it starts.
fn without_syscalls(calls: &[i64], test: impl FnOnce() + Send) {
    let rules = calls.iter().map(|&call| (call, Vec::new())).collect();
    let not_implemented = SeccompAction::Errno(libc::ENOSYS as u32);
    let architecture = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, not_implemented, architecture);
    let program: BpfProgram = filter.unwrap().try_into().unwrap();

    std::thread::scope(|scope| {
        scope.spawn(|| {
            seccompiler::apply_filter(&program).unwrap();
            test();
        });
    });
}

/// Makes a virtual environment that can import numpy, and returns its `site-packages`.
fn make_virtual_environment(folder: &Path) -> PathBuf {
    let status = Command::new("python3").args(["-m", "venv", "--without-pip"]).arg(folder).status();
    assert!(status.unwrap().success());

    let library = fs::read_dir(folder.join("lib")).unwrap().next().unwrap().unwrap().path();
    let site_packages = library.join("site-packages");
    let our_site_packages = arc_testkit::arckit_data().join("../..").canonicalize().unwrap();
    fs::write(site_packages.join("numpy.pth"), our_site_packages.to_str().unwrap()).unwrap();
    site_packages
}

#[test]
fn a_kernel_without_landlock_gets_bubblewrap() {
    assert_eq!(start(SandboxSettings::default()).isolation(), Isolation::Landlock);

    if has_bubblewrap() {
        without_syscalls(&[libc::SYS_landlock_create_ruleset], || {
            let sandbox = start(SandboxSettings::default());
            assert_eq!(sandbox.isolation(), Isolation::Bubblewrap);
            assert_eq!(run(&sandbox, "6 * 7").printed, "42\n");
        });
    }
}

#[test]
fn without_landlock_and_bubblewrap_nothing_runs_unless_isolation_is_turned_off() {
    let calls = [libc::SYS_landlock_create_ruleset, libc::SYS_mount, libc::SYS_pivot_root];
    without_syscalls(&calls, || {
        let error = Sandbox::start(&SandboxSettings::default(), Contents::default()).err().unwrap();
        assert!(error.to_string().contains("no Landlock, and bubblewrap fails"), "{error}");

        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "open").unwrap();
        let sandbox = start(settings_with(Isolation::None));
        assert_eq!(run(&sandbox, &format!("open({:?}).read()", file.path())).printed, "'open'\n");
    });
}

#[test]
fn a_users_own_interpreter_brings_its_packages_but_not_its_arckit() {
    let folder = tempfile::tempdir().unwrap();
    let site_packages = make_virtual_environment(folder.path());
    fs::write(site_packages.join("extra.py"), "value = 42").unwrap();
    let answers = site_packages.join("arckit/answers.json");
    fs::create_dir(site_packages.join("arckit")).unwrap();
    fs::write(&answers, "[]").unwrap();

    for default_sandbox in sandboxes() {
        assert!(run(default_sandbox, "import extra").result.is_err());

        let python = Some(folder.path().join("bin/python"));
        let sandbox =
            start(SandboxSettings { python, ..settings_with(default_sandbox.isolation()) });
        assert_eq!(run(&sandbox, "import extra; extra.value").printed, "42\n");
        assert!(run(&sandbox, &format!("open({answers:?})")).result.is_err());
    }
}

#[test]
fn an_interpreter_that_does_not_start_is_named_in_the_error() {
    let settings = SandboxSettings { python: Some("no-such-python".into()), ..Default::default() };
    let error = Sandbox::start(&settings, Contents::default()).err().unwrap();
    assert!(error.to_string().contains("cannot start no-such-python"));
}

#[test]
fn sessions_are_forked_from_one_parent_that_has_imported_numpy() {
    let code = "import os, sys; 'numpy' in sys.modules, os.getppid()";
    for sandbox in sandboxes() {
        let first = run(sandbox, code).printed;
        let second = run(sandbox, code).printed;
        assert!(first.starts_with("(True, "));
        assert_eq!(first, second);
    }
}

#[test]
fn the_parent_runs_without_importing_arc_train() {
    for sandbox in sandboxes() {
        assert_eq!(run(sandbox, "import sys; 'arc_train' in sys.modules").printed, "False\n");
    }
}
