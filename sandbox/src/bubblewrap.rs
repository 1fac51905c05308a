//! For kernels without Landlock: the warm parent runs in a read-only view of just the files that
//! sessions may read. Each session then mounts a scratch folder that only it has.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::filesystem::View;
use crate::interpreter::{Interpreter, bare_command, locate};

pub(crate) const SCRATCH: &str = "/scratch";

/// The command that runs the interpreter in the view, and takes the interpreter's arguments next.
pub(crate) fn command(interpreter: &Interpreter, view: &View) -> Result<Command> {
    let program = locate(Path::new("bwrap"))?;
    ensure!(program.is_file(), "bwrap is not on the path");
    let mut command = bare_command(program);
    // Process ids stay ours, so that sessions can be stopped. Without /proc they show nothing.
    command.args(["--unshare-user", "--unshare-net", "--unshare-ipc"]);
    // The one capability holds only in that namespace, and a session drops it after its mount.
    command.args(["--cap-drop", "ALL", "--cap-add", "CAP_SYS_ADMIN", "--dir", SCRATCH]);

    let start = [interpreter.executable.clone(), interpreter.prefix.join("pyvenv.cfg")];
    let real = |path: &PathBuf| Some((path.clone(), path.canonicalize().ok()?));
    let named: BTreeMap<PathBuf, PathBuf> =
        view.named.iter().chain(&start).filter_map(real).collect();
    let is_in_view = |path: &&PathBuf| view.roots.iter().any(|root| path.starts_with(root));
    let hidden = view.hidden.iter().filter(is_in_view).map(|path| (path, false));
    // In this order a folder comes before what is inside it, so the innermost rule holds.
    let mounts: BTreeMap<&PathBuf, bool> =
        named.values().map(|path| (path, true)).chain(hidden).collect();
    let mut covers = Vec::new();
    for (&path, &is_shown) in &mounts {
        let above = path.ancestors().skip(1).find_map(|folder| mounts.get(&folder.to_owned()));
        match (is_shown, above == Some(&true)) {
            (true, false) if path.starts_with("/dev") => {
                command.arg("--dev-bind").args([path, path])
            }
            (true, false) => command.arg("--ro-bind").args([path, path]),
            (false, true) if path.is_dir() => {
                covers.push(path);
                command.arg("--tmpfs").arg(path)
            }
            // A device cannot be opened through this kind of mount.
            (false, true) => command.args(["--ro-bind", "/dev/null"]).arg(path),
            _ => continue,
        };
    }
    for (path, target) in named.iter().filter(|(path, target)| path != target) {
        let is_there = |(other, real): (&PathBuf, &PathBuf)| {
            (other != path && path.starts_with(other)) || path.starts_with(real)
        };
        if !named.iter().any(is_there) {
            command.arg("--symlink").args([target, path]);
        }
    }
    for folder in covers.into_iter().map(PathBuf::as_path).chain([Path::new("/")]) {
        command.arg("--remount-ro").arg(folder);
    }
    command.arg(&interpreter.executable);
    Ok(command)
}
