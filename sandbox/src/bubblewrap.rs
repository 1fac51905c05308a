//! Isolation by bubblewrap, for kernels without Landlock.
//!
//! The warm parent runs in a read-only file system that holds only the files of the [`View`]. Each
//! session then mounts a private scratch folder.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, anyhow};

use crate::interpreter::{Interpreter, bare_command};
use crate::view::View;

/// Where a session mounts its scratch folder.
pub(crate) const SCRATCH: &str = "/scratch";

/// Maps the path by which Python reaches a file to that file's path with links resolved.
type RealPaths = BTreeMap<PathBuf, PathBuf>;

#[derive(Clone, Copy, PartialEq)]
enum Visibility {
    Shown,
    Hidden,
}

/// The command that runs the interpreter inside the view. Append the interpreter's arguments.
pub(crate) fn command(interpreter: &Interpreter, view: &View) -> Result<Command> {
    let bwrap = which::which("bwrap").map_err(|_| anyhow!("bwrap is not on the path"))?;
    let mut command = bare_command(std::path::absolute(bwrap)?);

    // The process ids are not unshared, because we stop sessions by their ids. A session learns
    // nothing from an id, as the view has no /proc.
    command.args(["--unshare-user", "--unshare-net", "--unshare-ipc"]);
    // A session needs CAP_SYS_ADMIN to mount its scratch folder, and then drops it. The capability
    // holds only inside the new user namespace.
    command.args(["--cap-drop", "ALL", "--cap-add", "CAP_SYS_ADMIN", "--dir", SCRATCH]);

    let real_paths = real_paths(interpreter, view);
    let covered_folders = add_mounts(&mut command, &real_paths, view);
    add_symlinks(&mut command, &real_paths);

    // Folders become read-only last, since the mounts and links above are created inside them.
    for folder in covered_folders {
        command.arg("--remount-ro").arg(folder);
    }
    command.args(["--remount-ro", "/"]);

    command.arg(&interpreter.executable);
    Ok(command)
}

/// Resolves the view's readable paths, and the files that Python needs to start. Missing paths are
/// left out.
fn real_paths(interpreter: &Interpreter, view: &View) -> RealPaths {
    let startup_files = [interpreter.executable.clone(), interpreter.prefix.join("pyvenv.cfg")];
    let paths = view.readable.iter().chain(&startup_files);
    paths.filter_map(|path| Some((path.clone(), path.canonicalize().ok()?))).collect()
}

/// Mounts the readable paths, and covers the hidden paths inside them. Returns the hidden folders,
/// each of which is covered by an empty tmpfs.
fn add_mounts(command: &mut Command, real_paths: &RealPaths, view: &View) -> Vec<PathBuf> {
    // The map is sorted, so a folder is mounted before its contents and the innermost rule wins.
    let mut mounts: BTreeMap<&Path, Visibility> = BTreeMap::new();
    for path in real_paths.values() {
        mounts.insert(path, Visibility::Shown);
    }
    for path in &view.hidden {
        if view.roots.iter().any(|root| path.starts_with(root)) {
            mounts.insert(path, Visibility::Hidden);
        }
    }

    let mut covered_folders = Vec::new();
    for (&path, &visibility) in &mounts {
        let enclosing = path.ancestors().skip(1).find_map(|folder| mounts.get(folder));
        let inherited = enclosing.copied().unwrap_or(Visibility::Hidden);
        if visibility == inherited {
            continue;
        }

        match visibility {
            Visibility::Shown if path.starts_with("/dev") => {
                command.arg("--dev-bind").args([path, path]);
            }
            Visibility::Shown => {
                command.arg("--ro-bind").args([path, path]);
            }
            Visibility::Hidden if path.is_dir() => {
                command.arg("--tmpfs").arg(path);
                covered_folders.push(path.to_owned());
            }
            // `--ro-bind` forbids devices, so opening the covered file fails.
            Visibility::Hidden => {
                command.args(["--ro-bind", "/dev/null"]).arg(path);
            }
        }
    }
    covered_folders
}

/// Recreates the links through which Python reaches its files, unless a mount or another link
/// already provides them.
fn add_symlinks(command: &mut Command, real_paths: &RealPaths) {
    for (link, target) in real_paths {
        if link == target {
            continue;
        }
        let is_provided = real_paths.iter().any(|(other, other_target)| {
            (other != link && link.starts_with(other)) || link.starts_with(other_target)
        });
        if !is_provided {
            command.arg("--symlink").args([target, link]);
        }
    }
}
