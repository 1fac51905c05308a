//! The Python that sessions run in, and where its files are.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::Result;
use arc_data::files::bad_input;
use serde::Deserialize;

const DESCRIBE: &str = "import json, site, sys
folders = [*filter(None, sys.path), *site.getsitepackages(), sys.base_prefix + '/lib']
print(json.dumps({'executable': sys.executable, 'prefix': sys.prefix, 'folders': folders}))";

/// A session's whole environment. Libraries get one thread, as sessions cannot start any.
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
    /// Links stay as they are: Python finds its environment from where its link stands.
    pub(crate) executable: PathBuf,
    pub(crate) prefix: PathBuf,
    /// Where it imports from.
    pub(crate) folders: Vec<PathBuf>,
}

impl Interpreter {
    pub(crate) fn ask(python: &Path) -> Result<Self> {
        let asked = bare_command(locate(python)?)
            .args(["-s", "-c", DESCRIBE])
            .stdin(Stdio::null())
            .output();
        let output = asked.map_err(|error| cannot_start(python, &error.to_string()))?;
        serde_json::from_slice(&output.stdout)
            .map_err(|_| cannot_start(python, last_line(&String::from_utf8_lossy(&output.stderr))))
    }
}

/// A command with nothing of our environment or working directory.
pub(crate) fn bare_command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.current_dir("/").env_clear().envs(ENVIRONMENT);
    // Where environment modules provide Python, it finds its own libraries by this.
    command.envs(std::env::var_os("LD_LIBRARY_PATH").map(|path| ("LD_LIBRARY_PATH", path)));
    command
}

/// A program's absolute path, by our `PATH` if it is a bare name.
pub(crate) fn locate(program: &Path) -> Result<PathBuf> {
    let folders = std::env::var_os("PATH").filter(|_| program.components().count() == 1);
    let mut on_path = folders.iter().flat_map(std::env::split_paths).map(|path| path.join(program));
    let found = on_path.find(|path| path.is_file()).unwrap_or(program.to_owned());
    std::path::absolute(found).map_err(|error| cannot_start(program, &error.to_string()))
}

pub(crate) fn last_line(errors: &str) -> &str {
    errors.lines().last().unwrap_or("it did not answer")
}

pub(crate) fn cannot_start(program: &Path, cause: &str) -> anyhow::Error {
    let message = format!("the sandbox cannot start {}: {cause}", program.display());
    bad_input(message, "`sandbox.python` must name Python 3.11 or later, with numpy")
}
