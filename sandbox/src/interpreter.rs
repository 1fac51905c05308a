//! Finds the Python that sessions run in, and asks it where its files are.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use anyhow::Result;
use arc_data::files::bad_input;
use serde::Deserialize;

/// Prints an [`Interpreter`] as JSON.
const DESCRIBE_SCRIPT: &str = "import json, site, sys
folders = [*filter(None, sys.path), *site.getsitepackages(), sys.base_prefix + '/lib']
print(json.dumps({'executable': sys.executable, 'prefix': sys.prefix, 'folders': folders}))";

/// The environment variables of a session. Numerical libraries are held to one thread, because
/// sessions cannot start threads.
const ENVIRONMENT: [(&str, &str); 7] = [
    ("PYTHONHASHSEED", "0"),
    ("PYTHONUTF8", "1"),
    ("PYTHONUNBUFFERED", "1"),
    ("PYTHONDONTWRITEBYTECODE", "1"),
    ("OMP_NUM_THREADS", "1"),
    ("OPENBLAS_NUM_THREADS", "1"),
    ("MKL_NUM_THREADS", "1"),
];

#[derive(Deserialize)]
pub(crate) struct Interpreter {
    /// `sys.executable`. A link is not resolved, because Python finds its virtual environment from
    /// the link's location.
    pub(crate) executable: PathBuf,
    /// `sys.prefix`.
    pub(crate) prefix: PathBuf,
    /// The folders that the interpreter imports from.
    pub(crate) folders: Vec<PathBuf>,
}

impl Interpreter {
    /// Runs `python` once to learn its paths. A bare name is looked up on our `PATH`.
    pub(crate) fn inspect(python: &Path) -> Result<Self> {
        let output = run_describe_script(python)
            .map_err(|error| cannot_start(python, &error.to_string()))?;
        serde_json::from_slice(&output.stdout).map_err(|_| {
            let stderr = String::from_utf8_lossy(&output.stderr);
            cannot_start(python, last_error_line(&stderr))
        })
    }
}

fn run_describe_script(python: &Path) -> io::Result<Output> {
    // A program that is not found is run all the same, so that the system's error says why it fails.
    let program = which::which(python).unwrap_or_else(|_| python.to_owned());
    let mut command = bare_command(std::path::absolute(program)?);
    command.args(["-s", "-c", DESCRIBE_SCRIPT]).stdin(Stdio::null()).output()
}

/// A command that inherits neither our environment variables nor our working directory. `program`
/// must therefore be an absolute path.
pub(crate) fn bare_command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.current_dir("/").env_clear().envs(ENVIRONMENT);

    // A Python from a cluster's environment modules needs this variable to find its own libraries.
    if let Some(library_path) = std::env::var_os("LD_LIBRARY_PATH") {
        command.env("LD_LIBRARY_PATH", library_path);
    }
    command
}

/// The last line of a failed Python's stderr, which names the exception.
pub(crate) fn last_error_line(stderr: &str) -> &str {
    stderr.lines().last().unwrap_or("it did not answer")
}

pub(crate) fn cannot_start(program: &Path, cause: &str) -> anyhow::Error {
    let message = format!("the sandbox cannot start {}: {cause}", program.display());
    bad_input(message, "`sandbox.python` must name Python 3.11 or later, with numpy")
}
