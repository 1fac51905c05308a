//! What a session may read, and how much it has written.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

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

/// The files that sessions see. Landlock and bubblewrap enforce the same view.
pub(crate) struct View {
    /// What is readable, by the paths through which Python reaches it.
    pub(crate) named: Vec<PathBuf>,
    /// The same, with links resolved.
    pub(crate) roots: BTreeSet<PathBuf>,
    /// What stays unreadable even below a root.
    pub(crate) hidden: Vec<PathBuf>,
}

impl View {
    /// The system's libraries and `python_folders`, but for `hidden` and arckit's answers.
    pub(crate) fn new(python_folders: &[PathBuf], hidden: &[PathBuf]) -> Self {
        let named: Vec<PathBuf> =
            python_folders.iter().cloned().chain(SYSTEM.map(PathBuf::from)).collect();
        let roots: BTreeSet<PathBuf> =
            named.iter().filter_map(|root| root.canonicalize().ok()).collect();
        let hidden = hidden.iter().cloned().chain(roots.iter().flat_map(|root| arckit_in(root)));
        let hidden = hidden.filter_map(|path| path.canonicalize().ok()).collect();
        Self { named, roots, hidden }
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

pub(crate) fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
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
