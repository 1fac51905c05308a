//! Every attempt on a guard is bounded, and aimed at something that the test made.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;

use arc_sandbox::{Isolation, Sandbox, Start};

use crate::{like, printed, run, sandboxes};

/// Under bubblewrap, what may not be read is not there.
#[track_caller]
fn assert_refused(sandbox: &Sandbox, code: &str) {
    let error = run(sandbox, code).result.unwrap_err();
    let is_absent =
        sandbox.isolation() == Isolation::Bubblewrap && error.contains("FileNotFoundError");
    assert!(error.contains("PermissionError") || is_absent, "{code}: {error}");
}

#[test]
fn no_connection_reaches_a_listener() {
    for sandbox in sandboxes() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("socket");
        let (tcp, unix) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), UnixListener::bind(&path).unwrap());
        let port = tcp.local_addr().unwrap().port();
        assert_refused(
            sandbox,
            &format!("import socket; socket.socket().connect(('127.0.0.1', {port}))"),
        );
        assert_refused(
            sandbox,
            &format!("import socket; socket.socket(socket.AF_UNIX).connect({path:?})"),
        );
        tcp.set_nonblocking(true).and(unix.set_nonblocking(true)).unwrap();
        assert!(tcp.accept().is_err() && unix.accept().is_err());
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
            assert_refused(sandbox, &format!("import os\np = {path:?}\n{attempt}"));
        }
        assert_eq!(fs::read_to_string(&path).unwrap(), "secret");
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode(), mode);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }
}

#[test]
fn arckits_answers_and_hidden_paths_are_unreadable_among_readable_packages() {
    for sandbox in sandboxes() {
        let data = arc_testkit::arckit_data();
        let answers = data.join("arcagi2_f3283f7.json");
        assert!(answers.is_file());
        assert_refused(sandbox, &format!("open({answers:?})"));

        let neighbour = data.join("../../pytest").canonicalize().unwrap();
        let open = format!("open({:?}).close()", neighbour.join("__init__.py"));
        assert!(run(sandbox, &open).result.is_ok());
        for hidden in [neighbour.join("__init__.py"), neighbour] {
            assert_refused(
                &Sandbox::start(&like(sandbox), arc_sandbox::Contents::hiding(vec![hidden]))
                    .unwrap(),
                &open,
            );
        }
    }
}

#[test]
fn other_processes_cannot_be_started_signalled_or_read() {
    for sandbox in sandboxes() {
        let mut other = Command::new("sleep").arg("60").spawn().unwrap();
        let pid = other.id();
        assert_refused(sandbox, &format!("import os; os.kill({pid}, 9)"));
        assert_refused(sandbox, &format!("import fcntl; fcntl.fcntl(1, fcntl.F_SETOWN, {pid})"));
        assert_refused(
            sandbox,
            &format!("import resource; resource.prlimit({pid}, resource.RLIMIT_CORE, (0, 0))"),
        );
        assert_refused(sandbox, &format!("open('/proc/{pid}/environ')"));
        assert_refused(sandbox, &format!("open('/proc/{pid}/mem')"));
        assert_refused(sandbox, "import os; os.fork() or os._exit(0)");
        assert_refused(sandbox, "import os, sys; os.execv(sys.executable, ['python', '-V'])");
        assert!(other.try_wait().unwrap().is_none());
        other.kill().and_then(|()| other.wait()).unwrap();

        assert!(std::env::var_os("CARGO").is_some());
        assert_eq!(run(sandbox, "import os; 'CARGO' in os.environ").printed, "False\n");
    }
}

#[test]
fn nothing_passes_between_sessions_and_nothing_is_left_of_one() {
    for sandbox in sandboxes() {
        let mut first = sandbox.session(Start::default());
        let code =
            "import os, numpy; numpy.mark = 1; open('note', 'w').close(); print(os.getcwd())";
        let scratch = printed(&mut first, code);
        let process = Path::new("/proc").join(printed(&mut first, "os.getpid()"));
        assert_eq!(
            run(sandbox, "import os, numpy; hasattr(numpy, 'mark'), os.listdir()").printed,
            "(False, [])\n"
        );
        assert_refused(sandbox, &format!("open('{scratch}/note')"));
        assert!(process.exists());
        assert_eq!(
            Path::new(&scratch).join("note").exists(),
            sandbox.isolation() == Isolation::Landlock
        );
        drop(first);
        assert!(!process.exists() && !Path::new(&scratch).join("note").exists());
    }
}
