//! Decides which files a session may read. Landlock and bubblewrap enforce the same view.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

/// The shared libraries that extension modules load when they are imported, and two devices.
const SYSTEM_PATHS: [&str; 8] = [
    "/lib",
    "/lib64",
    "/usr/lib",
    "/usr/lib64",
    "/usr/local/lib",
    "/etc/ld.so.cache",
    "/dev/null",
    "/dev/urandom",
];

/// Where the arckit package can be, relative to a Python's library folder.
const ARCKIT_LOCATIONS: [&str; 3] = ["arckit", "site-packages/arckit", "dist-packages/arckit"];

/// The files that sessions see.
pub(crate) struct View {
    /// The readable files and folders, by the paths through which Python reaches them.
    pub(crate) readable: Vec<PathBuf>,
    /// The paths of `readable` that exist, with links resolved.
    pub(crate) roots: BTreeSet<PathBuf>,
    /// Paths that stay unreadable even below a root, with links resolved.
    pub(crate) hidden: Vec<PathBuf>,
}

impl View {
    /// Shows `python_folders` and the system's libraries. Hides `hidden` and every copy of arckit,
    /// a package whose data holds the evaluation answers.
    pub(crate) fn new(python_folders: &[PathBuf], hidden: &[PathBuf]) -> Self {
        let mut readable = python_folders.to_vec();
        readable.extend(SYSTEM_PATHS.map(PathBuf::from));
        let roots: BTreeSet<PathBuf> =
            readable.iter().filter_map(|path| path.canonicalize().ok()).collect();

        let mut candidates = hidden.to_vec();
        for root in &roots {
            candidates.extend(possible_arckit_folders(root));
        }
        let hidden = candidates.iter().filter_map(|path| path.canonicalize().ok()).collect();

        Self { readable, roots, hidden }
    }
}

/// The folders in which any Python at or directly below `root` would have arckit.
fn possible_arckit_folders(root: &Path) -> Vec<PathBuf> {
    let is_named_python = |path: &PathBuf| {
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"python"))
    };
    let libraries = entries(root).filter(is_named_python).chain([root.to_owned()]);
    libraries.flat_map(|library| ARCKIT_LOCATIONS.map(|location| library.join(location))).collect()
}

/// The paths inside a folder. Whatever cannot be read is skipped.
pub(crate) fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
