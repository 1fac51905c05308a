//! What a session reports when its code succeeds, fails, crashes or exceeds a limit.

use std::sync::atomic::{AtomicBool, Ordering};

use arc_sandbox::{Isolation, SandboxSettings, Session, Start};
use rustix::process::{Pid, Signal, kill_process};
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};
use serde_json::{Value, json};

use crate::{printed, run, sandboxes, settings_with, start};

fn start_with_variables(variables: Value) -> Start {
    Start { variables: variables.as_object().unwrap().clone(), ..Start::default() }
}

/// The process id that `code` prints.
fn printed_pid(session: &mut Session, code: &str) -> Pid {
    Pid::from_raw(printed(session, code).parse().unwrap()).unwrap()
}

fn pid_of(session: &mut Session) -> Pid {
    printed_pid(session, "import os; os.getpid()")
}

#[test]
fn variables_last_and_the_last_expression_is_echoed() {
    for sandbox in sandboxes() {
        let mut session = sandbox.session(start_with_variables(json!({"grid": [[1, 2]]})));
        assert_eq!(printed(&mut session, "x = grid[0][1] * 21"), "");

        let code = "import sys\nprint('é', file=sys.stderr)\n1\nstr(x)";
        assert_eq!(printed(&mut session, code), "é\n'42'");
        assert_eq!(printed(&mut session, "x;"), "");
    }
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
    for sandbox in sandboxes() {
        let mut session = sandbox.session(Start::default());
        assert_eq!(printed(&mut session, code), "(Blobs(count=3), 4.0, 'kept')");
    }
}

#[test]
fn a_traceback_shows_only_the_models_own_code() {
    let code = "import json\ndef f():\n    return json.loads('')\nprint('before')\nf()";
    let expected = "Traceback (most recent call last):
  File \"<cell 1>\", line 5, in <module>
    f()
  File \"<cell 1>\", line 3, in f
    return json.loads('')
json.decoder.JSONDecodeError: Expecting value: line 1 column 1 (char 0)";
    for sandbox in sandboxes() {
        let outcome = run(sandbox, code);
        assert_eq!(outcome.printed, "before\n");
        assert_eq!(outcome.result, Err(expected.to_owned()));

        assert!(run(sandbox, "def f(:").result.unwrap_err().contains("SyntaxError"));
    }
}

/// A cell that fails, given a timeout of 1 second and a scratch folder of 1 MB.
struct FailingCell {
    code: &'static str,
    expected_message: &'static str,
    loses_variables: bool,
}

fn failing_cells(isolation: Isolation) -> Vec<FailingCell> {
    let raises =
        |code, expected_message| FailingCell { code, expected_message, loses_variables: false };
    let kills =
        |code, expected_message| FailingCell { code, expected_message, loses_variables: true };

    let endless_loop = "while True:\n  try: pass\n  except Exception: pass";
    let mut cells = vec![
        raises(endless_loop, "more than 1 seconds and was stopped"),
        raises("bytearray(3 << 30)", "MemoryError"),
        raises("input()", "there is no input"),
        raises("def f(): f()\nf()", "RecursionError"),
        raises("raise SystemExit(3)", "SystemExit: 3"),
        raises("raise ValueError('\\ud800')", "ValueError"),
        kills("import signal, time\nsignal.alarm(0)\ntime.sleep(60)", "and was killed"),
        kills("import os; os._exit(7)", "exited with status 7"),
        kills("import ctypes; ctypes.string_at(0)", "segmentation fault"),
        kills("import os; os.write(3, b'nonsense\\n')", "broke the interpreter's connection"),
        kills("import os; os.write(3, bytes(2 << 20))", "too large"),
    ];

    let large_file = "with open('big', 'wb') as f: f.write(bytes(2 << 20))";
    let many_files = "for i in range(9): open(str(i), 'wb').write(bytes(1 << 19))";
    // Under bubblewrap, the scratch folder is a mount of a fixed size, so the write itself fails.
    if isolation == Isolation::Bubblewrap {
        cells.extend([raises(large_file, "OSError"), raises(many_files, "No space left")]);
    } else {
        cells.extend([raises(large_file, "File too large"), kills(many_files, "more than 1 MB")]);
    }
    cells
}

#[test]
fn each_kind_of_failure_gets_a_message_and_the_session_goes_on() {
    for isolation in sandboxes().iter().map(|sandbox| sandbox.isolation()) {
        let settings =
            SandboxSettings { timeout_seconds: 1.0, scratch_mb: 1, ..settings_with(isolation) };
        let sandbox = start(settings);

        for FailingCell { code, expected_message, loses_variables } in failing_cells(isolation) {
            let mut session = sandbox.session(start_with_variables(json!({"given": 1})));
            printed(&mut session, "own = 2");

            let outcome = session.run(code).unwrap();
            let error = outcome.result.unwrap_err();
            assert!(error.contains(expected_message), "{code}: {error}");
            assert!(error.len() < 600, "{code}: {error}");
            assert_eq!(outcome.variables_lost, loses_variables, "{code}");

            let expected = if loses_variables { "(1, False)" } else { "(1, True)" };
            assert_eq!(printed(&mut session, "given, 'own' in dir()"), expected, "{code}");
        }
    }
}

#[test]
fn a_flood_of_output_keeps_its_start_and_end() {
    for sandbox in sandboxes() {
        let text = run(sandbox, "print('start' + 'x' * 5_000_000 + 'end')").printed;
        assert!(text.starts_with("startx"));
        assert!(text.ends_with("xend\n"));
        assert!(text.len() < 4100);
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
            let code = format!("drawn == random.Random({seed}).random()");
            assert_eq!(printed(session, &code), "True");
        }
    }
}

#[test]
fn a_dead_parent_is_a_sandbox_error_and_is_replaced() {
    for shared_sandbox in sandboxes() {
        let sandbox = start(settings_with(shared_sandbox.isolation()));
        let mut session = sandbox.session(Start::default());
        let parent = printed_pid(&mut session, "import os; os.getppid()");
        kill_process(parent, Signal::KILL).unwrap();

        let error = session.run("import time; time.sleep(5)").unwrap_err();
        assert!(error.to_string().contains("has died"));
        assert_eq!(printed(&mut sandbox.session(Start::default()), "1 + 1"), "2");
    }
}

#[test]
fn time_spent_waiting_for_a_core_is_not_counted() {
    let sandbox = start(SandboxSettings { timeout_seconds: 0.5, ..SandboxSettings::default() });
    let mut session = sandbox.session(Start::default());
    let mut shared_core = CpuSet::new();
    shared_core.set(sched_getcpu());
    sched_setaffinity(Some(pid_of(&mut session)), &shared_core).unwrap();

    // Beside ten busy threads on one core, 0.3 seconds of computing take about 3 seconds.
    let code =
        "import time\nend = time.process_time() + 0.3\nwhile time.process_time() < end: pass";
    let is_done = AtomicBool::new(false);
    let outcome = std::thread::scope(|scope| {
        for _ in 0..10 {
            scope.spawn(|| {
                sched_setaffinity(None, &shared_core).unwrap();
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
fn a_session_that_is_killed_from_outside_is_a_sandbox_error() {
    for sandbox in sandboxes() {
        let mut session = sandbox.session(Start::default());
        kill_process(pid_of(&mut session), Signal::KILL).unwrap();
        assert!(session.run("1").unwrap_err().to_string().contains("ended from outside"));

        // Code that closes its channel is killed by the same signal, but is itself to blame.
        let outcome = session.run("import os, time; os.close(3); time.sleep(9)").unwrap();
        assert!(outcome.result.is_err());
        assert!(outcome.variables_lost);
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
