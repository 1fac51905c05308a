use std::sync::atomic::{AtomicBool, Ordering};

use arc_sandbox::{Isolation, SandboxSettings, Session, Start};
use serde_json::json;

use crate::{like, printed, run, sandboxes, start};

#[test]
fn variables_last_and_the_last_expression_is_echoed() {
    for sandbox in sandboxes() {
        let variables = json!({"grid": [[1, 2]]}).as_object().unwrap().clone();
        let mut session = sandbox.session(Start { variables, ..Start::default() });
        assert_eq!(printed(&mut session, "x = grid[0][1] * 21"), "");
        assert_eq!(
            printed(&mut session, "import sys\nprint('é', file=sys.stderr)\n1\nstr(x)"),
            "é\n'42'"
        );
        assert_eq!(printed(&mut session, "x;"), "");
    }
}

#[test]
fn numpy_scipy_dataclasses_and_scratch_files_work() {
    for sandbox in sandboxes() {
        let code = "import dataclasses, pathlib, tempfile, numpy as np
from scipy import linalg, ndimage, optimize, signal, stats
@dataclasses.dataclass
class Blobs: count: int
pathlib.Path('note').write_text('kept')
tempfile.TemporaryFile().write(b'x')
Blobs(ndimage.label(np.eye(3))[1]), float(linalg.det(2 * np.eye(2))), open('note').read()";
        assert_eq!(
            printed(&mut sandbox.session(Start::default()), code),
            "(Blobs(count=3), 4.0, 'kept')"
        );
    }
}

#[test]
fn a_traceback_shows_only_the_models_own_code() {
    for sandbox in sandboxes() {
        let outcome =
            run(sandbox, "import json\ndef f():\n    return json.loads('')\nprint('before')\nf()");
        let expected = "Traceback (most recent call last):
  File \"<cell 1>\", line 5, in <module>
    f()
  File \"<cell 1>\", line 3, in f
    return json.loads('')
json.decoder.JSONDecodeError: Expecting value: line 1 column 1 (char 0)";
        assert_eq!(
            (outcome.printed.as_str(), outcome.result),
            ("before\n", Err(expected.to_owned()))
        );
        assert!(run(sandbox, "def f(:").result.unwrap_err().contains("SyntaxError"));
    }
}

#[test]
fn each_kind_of_mishap_gets_a_message_and_the_session_goes_on() {
    for sandbox in sandboxes() {
        let sandbox =
            start(SandboxSettings { timeout_seconds: 1.0, scratch_mb: 1, ..like(sandbox) });
        let is_mounted = sandbox.isolation() == Isolation::Bubblewrap;
        let (too_large, too_many) = if is_mounted {
            ("OSError", "No space left")
        } else {
            ("File too large", "more than 1 MB")
        };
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
            ("with open('big', 'wb') as f: f.write(bytes(2 << 20))", too_large, false),
            ("import signal, time\nsignal.alarm(0)\ntime.sleep(60)", "and was killed", true),
            ("import os; os._exit(7)", "exited with status 7", true),
            ("import ctypes; ctypes.string_at(0)", "segmentation fault", true),
            ("for i in range(9): open(str(i), 'wb').write(bytes(1 << 19))", too_many, !is_mounted),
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
}

#[test]
fn a_flood_of_output_keeps_its_start_and_end() {
    for sandbox in sandboxes() {
        let outcome = run(sandbox, "print('start' + 'x' * 5_000_000 + 'end')");
        let text = outcome.printed;
        assert!(text.starts_with("startx") && text.ends_with("xend\n") && text.len() < 4100);
        assert!(text.contains(&format!("[{} bytes left out]", 5_000_009 - 4000)));
    }
}

#[test]
fn hundreds_of_sessions_are_open_at_once_each_with_its_own_seed() {
    for sandbox in sandboxes() {
        let open = |seed| sandbox.session(Start { seed, ..Start::default() });
        let mut sessions: Vec<Session> = (0..300).map(open).collect();
        for session in &mut sessions {
            printed(session, "import random; drawn = random.random()");
        }
        for (seed, session) in sessions.iter_mut().enumerate() {
            assert_eq!(
                printed(session, &format!("drawn == random.Random({seed}).random()")),
                "True"
            );
        }
    }
}

#[test]
fn a_dead_parent_is_an_error_of_ours_and_is_replaced() {
    for sandbox in sandboxes() {
        let sandbox = start(like(sandbox));
        let mut session = sandbox.session(Start::default());
        let parent = printed(&mut session, "import os; os.getppid()");
        let parent = rustix::process::Pid::from_raw(parent.parse().unwrap()).unwrap();
        rustix::process::kill_process(parent, rustix::process::Signal::KILL).unwrap();
        assert!(
            session.run("import time; time.sleep(5)").unwrap_err().to_string().contains("has died")
        );
        assert_eq!(printed(&mut sandbox.session(Start::default()), "1 + 1"), "2");
    }
}

fn pid_of(session: &mut Session) -> rustix::process::Pid {
    let pid = printed(session, "import os; os.getpid()");
    rustix::process::Pid::from_raw(pid.parse().unwrap()).unwrap()
}

#[test]
fn time_spent_waiting_for_a_core_is_not_counted() {
    use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};

    let sandbox = start(SandboxSettings { timeout_seconds: 0.5, ..SandboxSettings::default() });
    let (mut session, mut core) = (sandbox.session(Start::default()), CpuSet::new());
    core.set(sched_getcpu());
    sched_setaffinity(Some(pid_of(&mut session)), &core).unwrap();
    let is_done = AtomicBool::new(false);
    let code =
        "import time\nend = time.process_time() + 0.3\nwhile time.process_time() < end: pass";
    let outcome = std::thread::scope(|scope| {
        for _ in 0..10 {
            scope.spawn(|| {
                sched_setaffinity(None, &core).unwrap();
                while !is_done.load(Ordering::Relaxed) {
                    std::hint::spin_loop();
                }
            });
        }
        let outcome = session.run(code);
        is_done.store(true, Ordering::Relaxed);
        outcome
    });
    assert_eq!(outcome.unwrap().result, Ok(json!(null)));
}

#[test]
fn a_session_that_is_killed_from_outside_is_an_error_of_ours() {
    for sandbox in sandboxes() {
        let mut session = sandbox.session(Start::default());
        rustix::process::kill_process(pid_of(&mut session), rustix::process::Signal::KILL).unwrap();
        assert!(session.run("1").unwrap_err().to_string().contains("ended from outside"));
        let hung_up = session.run("import os, time; os.close(3); time.sleep(9)").unwrap();
        assert!(hung_up.result.is_err() && hung_up.variables_lost);
    }
}

#[test]
fn closing_stdout_silences_only_that_cell() {
    for sandbox in sandboxes() {
        let mut session = sandbox.session(Start::default());
        printed(&mut session, "import sys; sys.stdout.close(); sys.stderr.close()");
        assert_eq!(printed(&mut session, "print('é', file=sys.stderr); 1"), "é\n1");
    }
}
