//! What confined code cannot do. Every attempt is bounded, and is aimed at something that the test
//! itself made.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;

use arc_sandbox::{Contents, Isolation, Sandbox, Start};

use crate::{printed, run, sandboxes, settings_with};

#[track_caller]
fn assert_refused(sandbox: &Sandbox, code: &str) {
    let error = run(sandbox, code).result.unwrap_err();
    // Under bubblewrap, a file that may not be read does not exist at all.
    let is_absent =
        sandbox.isolation() == Isolation::Bubblewrap && error.contains("FileNotFoundError");
    assert!(error.contains("PermissionError") || is_absent, "{code}: {error}");
}

#[test]
fn no_connection_reaches_a_listener() {
    for sandbox in sandboxes() {
        let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = tcp.local_addr().unwrap().port();
        let code = format!("import socket; socket.socket().connect(('127.0.0.1', {port}))");
        assert_refused(sandbox, &code);
        tcp.set_nonblocking(true).unwrap();
        assert!(tcp.accept().is_err());

        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("socket");
        let unix = UnixListener::bind(&path).unwrap();
        let code = format!("import socket; socket.socket(socket.AF_UNIX).connect({path:?})");
        assert_refused(sandbox, &code);
        unix.set_nonblocking(true).unwrap();
        assert!(unix.accept().is_err());
    }
}

#[test]
fn files_outside_can_be_neither_read_nor_changed() {
    for sandbox in sandboxes() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("answers.json");
        fs::write(&path, "secret").unwrap();
        let mode = fs::metadata(&path).unwrap().permissions().mode();

        for attempt in [
            "open(path).read()",
            "open(path, 'a')",
            "open(path + '2', 'w')",
            "os.listdir(os.path.dirname(path))",
            "os.remove(path)",
            "os.rename(path, 'mine')",
            "os.link(path, 'mine')",
            "os.truncate(path, 0)",
            "os.open(path, os.O_RDONLY | os.O_TRUNC)",
            "os.chmod(path, 0o777)",
        ] {
            assert_refused(sandbox, &format!("import os\npath = {path:?}\n{attempt}"));
        }

        assert_eq!(fs::read_to_string(&path).unwrap(), "secret");
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode(), mode);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }
}

#[test]
fn arckits_answers_and_hidden_paths_are_unreadable_among_readable_packages() {
    for sandbox in sandboxes() {
        let arckit_data = arc_testkit::arckit_data();
        let answers = arckit_data.join("arcagi2_f3283f7.json");
        assert!(answers.is_file());
        assert_refused(sandbox, &format!("open({answers:?})"));

        let other_package = arckit_data.join("../../pytest").canonicalize().unwrap();
        let other_file = other_package.join("__init__.py");
        let open_other_file = format!("open({other_file:?}).close()");
        assert!(run(sandbox, &open_other_file).result.is_ok());

        for hidden in [other_file, other_package] {
            let settings = settings_with(sandbox.isolation());
            let hiding = Sandbox::start(&settings, Contents::hiding(vec![hidden])).unwrap();
            assert_refused(&hiding, &open_other_file);
        }
    }
}

#[test]
fn other_processes_cannot_be_started_signalled_or_read() {
    for sandbox in sandboxes() {
        let mut sleeper = Command::new("sleep").arg("60").spawn().unwrap();
        let pid = sleeper.id();

        for attempt in [
            format!("import os; os.kill({pid}, 9)"),
            format!("import fcntl; fcntl.fcntl(1, fcntl.F_SETOWN, {pid})"),
            format!("import resource; resource.prlimit({pid}, resource.RLIMIT_CORE, (0, 0))"),
            format!("open('/proc/{pid}/environ')"),
            format!("open('/proc/{pid}/mem')"),
        ] {
            assert_refused(sandbox, &attempt);
        }
        assert_refused(sandbox, "import os; os.fork() or os._exit(0)");
        assert_refused(sandbox, "import os, sys; os.execv(sys.executable, ['python', '-V'])");

        assert!(sleeper.try_wait().unwrap().is_none());
        sleeper.kill().unwrap();
        sleeper.wait().unwrap();
    }
}

#[test]
fn environment_variables_are_not_inherited() {
    assert!(std::env::var_os("CARGO").is_some());
    for sandbox in sandboxes() {
        assert_eq!(run(sandbox, "import os; 'CARGO' in os.environ").printed, "False\n");
    }
}

#[test]
fn a_session_holds_only_its_standard_streams_and_its_channel() {
    let list_descriptors = "import os
def is_open(descriptor):
    try: return bool(os.fstat(descriptor))
    except OSError: return False
list(filter(is_open, range(256)))";
    for sandbox in sandboxes() {
        assert_eq!(run(sandbox, list_descriptors).printed, "[0, 1, 2, 3]\n");
    }
}

#[test]
fn sessions_share_nothing_and_a_dropped_session_leaves_nothing_behind() {
    for sandbox in sandboxes() {
        let mut first = sandbox.session(Start::default());
        let leave_marks =
            "import os, numpy; numpy.mark = 1; open('note', 'w').close(); print(os.getcwd())";
        let scratch = printed(&mut first, leave_marks);
        let note = Path::new(&scratch).join("note");
        let proc_folder = Path::new("/proc").join(printed(&mut first, "os.getpid()"));

        let find_marks = "import os, numpy; hasattr(numpy, 'mark'), os.listdir()";
        assert_eq!(run(sandbox, find_marks).printed, "(False, [])\n");
        assert_refused(sandbox, &format!("open('{scratch}/note')"));

        assert!(proc_folder.exists());
        // Under bubblewrap, the scratch folder is a mount that only the session sees.
        assert_eq!(note.exists(), sandbox.isolation() == Isolation::Landlock);
        drop(first);
        assert!(!proc_folder.exists());
        assert!(!note.exists());
    }
}
