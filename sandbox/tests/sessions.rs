//! Real sessions. Every attempt on a guard is bounded, and aimed at something that the test made.
#![allow(clippy::unwrap_used)]

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use arc_sandbox::{Outcome, Sandbox, SandboxSettings, Session, Start};
use serde_json::json;

static SANDBOX: LazyLock<Sandbox> = LazyLock::new(|| start(SandboxSettings::default()));

fn start(settings: SandboxSettings) -> Sandbox {
    Sandbox::start(&settings, &[]).unwrap()
}

fn run(code: &str) -> Outcome {
    SANDBOX.session(Start::default()).run(code).unwrap()
}

fn printed(session: &mut Session, code: &str) -> String {
    let outcome = session.run(code).unwrap();
    assert!(outcome.result.is_ok(), "{outcome:?}");
    outcome.printed.trim_end().to_owned()
}

#[track_caller]
fn assert_refused(code: &str) {
    let error = run(code).result.unwrap_err();
    assert!(error.contains("PermissionError"), "{code}: {error}");
}

#[test]
fn variables_last_and_the_last_expression_is_echoed() {
    let variables = json!({"grid": [[1, 2]]}).as_object().unwrap().clone();
    let mut session = SANDBOX.session(Start { variables, ..Start::default() });
    assert_eq!(printed(&mut session, "x = grid[0][1] * 21"), "");
    assert_eq!(
        printed(&mut session, "import sys\nprint('é', file=sys.stderr)\n1\nstr(x)"),
        "é\n'42'"
    );
    assert_eq!(printed(&mut session, "x;"), "");
}

#[test]
fn numpy_scipy_dataclasses_and_scratch_files_work() {
    let code = "import dataclasses, pathlib, tempfile, numpy as np
from scipy import linalg, ndimage, optimize, signal, stats
@dataclasses.dataclass
class Blobs: count: int
pathlib.Path('note').write_text('kept')
tempfile.TemporaryFile().write(b'x')
Blobs(ndimage.label(np.eye(3))[1]), float(linalg.det(2 * np.eye(2))), open('note').read()";
    assert_eq!(
        printed(&mut SANDBOX.session(Start::default()), code),
        "(Blobs(count=3), 4.0, 'kept')"
    );
}

#[test]
fn a_traceback_shows_only_the_models_own_code() {
    let outcome = run("import json\ndef f():\n    return json.loads('')\nprint('before')\nf()");
    let expected = "Traceback (most recent call last):
  File \"<cell 1>\", line 5, in <module>
    f()
  File \"<cell 1>\", line 3, in f
    return json.loads('')
json.decoder.JSONDecodeError: Expecting value: line 1 column 1 (char 0)";
    assert_eq!((outcome.printed.as_str(), outcome.result), ("before\n", Err(expected.to_owned())));
    assert!(run("def f(:").result.unwrap_err().contains("SyntaxError"));
}

#[test]
fn each_kind_of_mishap_gets_a_message_and_the_session_goes_on() {
    let sandbox =
        start(SandboxSettings { timeout_seconds: 1.0, scratch_mb: 1, ..Default::default() });
    let cases = [
        (
            "while True:\n  try: pass\n  except Exception: pass",
            "more than 1 seconds and was stopped",
            false,
        ),
        ("bytearray(3 << 30)", "MemoryError", false),
        ("input()", "there is no input", false),
        ("def f(): f()\nf()", "RecursionError", false),
        ("raise SystemExit(3)", "SystemExit: 3", false),
        ("raise ValueError('\\ud800')", "ValueError", false),
        ("with open('big', 'wb') as f: f.write(bytes(2 << 20))", "File too large", false),
        ("import signal, time\nsignal.alarm(0)\ntime.sleep(60)", "and was killed", true),
        ("import os; os._exit(7)", "exited with status 7", true),
        ("import ctypes; ctypes.string_at(0)", "segmentation fault", true),
        ("for i in range(9): open(str(i), 'wb').write(bytes(1 << 19))", "more than 1 MB", true),
        ("import os; os.write(3, b'nonsense\\n')", "broke the interpreter's connection", true),
        ("import os; os.write(3, bytes(2 << 20))", "too large", true),
    ];
    for (code, message, lost) in cases {
        let variables = json!({"given": 1}).as_object().unwrap().clone();
        let mut session = sandbox.session(Start { variables, ..Start::default() });
        printed(&mut session, "own = 2");
        let outcome = session.run(code).unwrap();
        let error = outcome.result.unwrap_err();
        assert!(error.contains(message) && error.len() < 600, "{code}: {error}");
        assert_eq!(outcome.variables_lost, lost, "{code}");
        let expected = if lost { "(1, False)" } else { "(1, True)" };
        assert_eq!(printed(&mut session, "given, 'own' in dir()"), expected, "{code}");
    }
}

#[test]
fn a_flood_of_output_keeps_its_start_and_end() {
    let outcome = run("print('start' + 'x' * 5_000_000 + 'end')");
    let text = outcome.printed;
    assert!(text.starts_with("startx") && text.ends_with("xend\n") && text.len() < 4100);
    assert!(text.contains(&format!("[{} bytes left out]", 5_000_009 - 4000)));
}

#[test]
fn no_connection_reaches_a_listener() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("socket");
    let (tcp, unix) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), UnixListener::bind(&path).unwrap());
    let port = tcp.local_addr().unwrap().port();
    assert_refused(&format!("import socket; socket.socket().connect(('127.0.0.1', {port}))"));
    assert_refused(&format!("import socket; socket.socket(socket.AF_UNIX).connect({path:?})"));
    tcp.set_nonblocking(true).and(unix.set_nonblocking(true)).unwrap();
    assert!(tcp.accept().is_err() && unix.accept().is_err());
}

#[test]
fn files_outside_can_be_neither_read_nor_changed() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("answers.json");
    fs::write(&path, "secret").unwrap();
    let mode = fs::metadata(&path).unwrap().permissions().mode();
    for attempt in [
        "open(p).read()",
        "open(p, 'a')",
        "open(p + '2', 'w')",
        "os.listdir(os.path.dirname(p))",
        "os.remove(p)",
        "os.rename(p, 'mine')",
        "os.link(p, 'mine')",
        "os.truncate(p, 0)",
        "os.open(p, os.O_RDONLY | os.O_TRUNC)",
        "os.chmod(p, 0o777)",
    ] {
        assert_refused(&format!("import os\np = {path:?}\n{attempt}"));
    }
    assert_eq!(fs::read_to_string(&path).unwrap(), "secret");
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode(), mode);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

#[test]
fn arckits_answers_and_hidden_paths_are_unreadable_among_readable_packages() {
    let data = arc_testkit::arckit_data();
    let answers = data.join("arcagi2_f3283f7.json");
    assert!(answers.is_file());
    assert_refused(&format!("open({answers:?})"));

    let neighbour = data.join("../../pytest");
    let open = format!("open({:?}).close()", neighbour.join("__init__.py"));
    assert!(run(&open).result.is_ok());
    let sandbox = Sandbox::start(&SandboxSettings::default(), &[neighbour]).unwrap();
    let error = sandbox.session(Start::default()).run(&open).unwrap().result.unwrap_err();
    assert!(error.contains("PermissionError"));
}

#[test]
fn other_processes_cannot_be_started_signalled_or_read() {
    let mut other = Command::new("sleep").arg("60").spawn().unwrap();
    let pid = other.id();
    assert_refused(&format!("import os; os.kill({pid}, 9)"));
    assert_refused(&format!("import fcntl; fcntl.fcntl(1, fcntl.F_SETOWN, {pid})"));
    assert_refused(&format!(
        "import resource; resource.prlimit({pid}, resource.RLIMIT_CORE, (0, 0))"
    ));
    assert_refused(&format!("open('/proc/{pid}/environ')"));
    assert_refused(&format!("open('/proc/{pid}/mem')"));
    assert_refused("import os; os.fork() or os._exit(0)");
    assert_refused("import os, sys; os.execv(sys.executable, ['python', '-V'])");
    assert!(other.try_wait().unwrap().is_none());
    other.kill().and_then(|()| other.wait()).unwrap();

    assert!(std::env::var_os("CARGO").is_some());
    assert_eq!(run("import os; 'CARGO' in os.environ").printed, "False\n");
}

#[test]
fn nothing_passes_between_sessions_and_nothing_is_left_of_one() {
    let mut first = SANDBOX.session(Start::default());
    let code = "import os, numpy; numpy.mark = 1; open('note', 'w').close(); print(os.getcwd())";
    let scratch = printed(&mut first, code);
    let process = Path::new("/proc").join(printed(&mut first, "os.getpid()"));
    assert_eq!(
        run("import os, numpy; hasattr(numpy, 'mark'), os.listdir()").printed,
        "(False, [])\n"
    );
    assert_refused(&format!("open('{scratch}/note')"));
    assert!(process.exists() && Path::new(&scratch).exists());
    drop(first);
    assert!(!process.exists() && !Path::new(&scratch).exists());
}

#[test]
fn hundreds_of_sessions_are_open_at_once_each_with_its_own_seed() {
    let open = |seed| SANDBOX.session(Start { seed, ..Start::default() });
    let mut sessions: Vec<Session> = (0..300).map(open).collect();
    for session in &mut sessions {
        printed(session, "import random; drawn = random.random()");
    }
    for (seed, session) in sessions.iter_mut().enumerate() {
        assert_eq!(printed(session, &format!("drawn == random.Random({seed}).random()")), "True");
    }
}

#[test]
fn a_dead_parent_is_an_error_of_ours_and_is_replaced() {
    let sandbox = start(SandboxSettings::default());
    let mut session = sandbox.session(Start::default());
    let parent = printed(&mut session, "import os; os.getppid()");
    let parent = rustix::process::Pid::from_raw(parent.parse().unwrap()).unwrap();
    rustix::process::kill_process(parent, rustix::process::Signal::KILL).unwrap();
    assert!(
        session.run("import time; time.sleep(5)").unwrap_err().to_string().contains("has died")
    );
    assert_eq!(printed(&mut sandbox.session(Start::default()), "1 + 1"), "2");
}

#[test]
fn an_interpreter_that_does_not_start_is_named() {
    let settings = SandboxSettings { python: Some("no-such-python".into()), ..Default::default() };
    let error = Sandbox::start(&settings, &[]).err().unwrap();
    assert!(error.to_string().contains("cannot start no-such-python"));
}
