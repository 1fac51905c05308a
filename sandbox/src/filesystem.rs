//! What a session may read and write, as Landlock rules.
//!
//! Landlock can only allow. To keep a path hidden inside a readable folder, the folder's other
//! entries are allowed one by one in its place.

use std::collections::BTreeSet;
use std::fs;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_files::bad_input;
use landlock::{
    ABI, Access, AccessFs, BitFlags, PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreatedAttr,
    make_bitflags,
};

/// Shared libraries, which extension modules load when they are imported.
const SYSTEM: [&str; 8] = [
    "/lib",
    "/lib64",
    "/usr/lib",
    "/usr/lib64",
    "/usr/local/lib",
    "/etc/ld.so.cache",
    "/dev/null",
    "/dev/urandom",
];

pub(crate) struct Filesystem {
    /// Folders whose names may be listed, which importing needs.
    listable: BTreeSet<PathBuf>,
    readable: BTreeSet<PathBuf>,
}

impl Filesystem {
    /// Allows the system's libraries and `python_folders`, but for `hidden` and arckit's answers.
    pub(crate) fn new(python_folders: &[PathBuf], hidden: &[PathBuf]) -> Self {
        let roots = python_folders.iter().map(PathBuf::as_path).chain(SYSTEM.map(Path::new));
        let roots: BTreeSet<PathBuf> = roots.filter_map(|root| root.canonicalize().ok()).collect();
        let hidden = hidden.iter().cloned().chain(roots.iter().flat_map(|root| arckit_in(root)));
        let hidden: Vec<PathBuf> = hidden.filter_map(|path| path.canonicalize().ok()).collect();

        let (mut readable, mut opened) = (BTreeSet::new(), BTreeSet::new());
        let mut pending: Vec<PathBuf> = roots.iter().cloned().collect();
        while let Some(path) = pending.pop() {
            // An environment may lie inside a hidden folder; only its own hidden parts count.
            let is_hidden = hidden.iter().any(|hidden| {
                let needed = |root: &PathBuf| path.starts_with(root) && root.starts_with(hidden);
                path == *hidden || (path.starts_with(hidden) && !roots.iter().any(needed))
            });
            if is_hidden {
                continue;
            }
            if !hidden.iter().any(|hidden| hidden.starts_with(&path)) {
                readable.insert(path);
            } else if opened.insert(path.clone()) {
                // Links are not followed: what they lead to is allowed in its own right, or not.
                pending.extend(entries(&path).filter(|entry| !entry.is_symlink()));
            }
        }
        Self { listable: roots.into_iter().filter(|root| root.is_dir()).collect(), readable }
    }

    /// The rules of a session that may write below `scratch`.
    pub(crate) fn ruleset(&self, scratch: &Path) -> Result<OwnedFd> {
        let writing = make_bitflags!(AccessFs::{
            ReadFile | ReadDir | WriteFile | Truncate | MakeReg | MakeDir | RemoveFile | RemoveDir
        });
        let mut rules = Ruleset::default().handle_access(AccessFs::from_all(ABI::V5))?.create()?;
        let mut allow = |path: &Path, access: BitFlags<AccessFs>| -> Result<()> {
            // A package may have been uninstalled since the list was made.
            if let Ok(path) = PathFd::new(path) {
                (&mut rules).add_rule(PathBeneath::new(path, access))?;
            }
            Ok(())
        };
        self.listable.iter().try_for_each(|path| allow(path, AccessFs::ReadDir.into()))?;
        self.readable.iter().try_for_each(|path| allow(path, AccessFs::ReadFile.into()))?;
        allow(Path::new("/dev/null"), AccessFs::WriteFile.into())?;
        allow(scratch, writing)?;
        Option::<OwnedFd>::from(rules).ok_or_else(|| {
            bad_input(
                "this kernel has no Landlock, so model-written code cannot be confined",
                "use Linux 5.13 or later with Landlock enabled; a container must allow its calls",
            )
        })
    }
}

/// Where any Python below `root` would have arckit, whose data holds the evaluation answers.
fn arckit_in(root: &Path) -> Vec<PathBuf> {
    let is_python = |path: &PathBuf| {
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"python"))
    };
    let pythons = entries(root).filter(is_python).chain([root.to_owned()]);
    let places = ["arckit", "site-packages/arckit", "dist-packages/arckit"];
    pythons.flat_map(|python| places.map(|place| python.join(place))).collect()
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Whether a scratch folder holds more than `limit` bytes. Every entry counts as at least a
/// block, and a folder that cannot be looked into counts as too full.
pub(crate) fn is_over(scratch: &Path, limit: u64) -> bool {
    let mut total = 0;
    let mut pending = vec![scratch.to_owned()];
    while let Some(folder) = pending.pop() {
        let entries = match fs::read_dir(&folder) {
            Ok(entries) => entries,
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => continue,
            Err(_) => return true,
        };
        for entry in entries.flatten() {
            let Ok(metadata) = entry.metadata() else { continue };
            total += metadata.len().max(4096);
            if total > limit {
                return true;
            }
            if metadata.is_dir() {
                pending.push(entry.path());
            }
        }
    }
    false
}
