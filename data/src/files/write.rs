//! Atomic writes. A file or folder is written as a draft and then renamed into place, so that a
//! crash leaves either the old version or the new version, and never part of one.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, RenameFlags, linkat, renameat_with};
use serde::Serialize;
use tempfile::TempPath;

use crate::files::error::{bad_input, unreadable, unwritable};
use crate::files::fingerprint::Fingerprint;

/// The start of the name of a file or folder that is still being written.
pub const DRAFT_PREFIX: &str = ".draft-";

// Permissions before the umask is applied.
const FILE_MODE: u32 = 0o666;
const PRIVATE_FILE_MODE: u32 = 0o600;
const FOLDER_MODE: u32 = 0o777;

/// The longest chain of symbolic links that is followed. Linux has the same limit.
const MAX_LINKS: usize = 40;

/// A file that appears under its name only on [`AtomicFile::commit`]. If it is dropped before that,
/// any existing file of that name stays as it was.
pub struct AtomicFile {
    draft: BufWriter<File>,
    /// A draft is normally an unnamed file (`O_TMPFILE`), which disappears with the process however
    /// the process ends. It has a path only on a filesystem without unnamed files, such as NFS.
    draft_path: Option<TempPath>,
    path: PathBuf,
}

impl AtomicFile {
    /// Starts a draft of the file, and creates the folders above `path`.
    pub fn create(path: &Path) -> Result<Self> {
        Self::with_mode(path, FILE_MODE)
    }

    fn with_mode(path: &Path, mode: u32) -> Result<Self> {
        let path = resolve_links(path);
        if path.exists() && !path.is_file() {
            let message = format!("cannot write {}: it is not an ordinary file", path.display());
            return Err(bad_input(message, "name a file"));
        }
        let folder = create_parent_folder(&path)?;

        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        if let Ok(unnamed) = rustix::fs::open(folder, flags, Mode::from(mode)) {
            return Ok(Self { draft: BufWriter::new(unnamed.into()), draft_path: None, path });
        }

        let named =
            draft_builder(mode).tempfile_in(folder).map_err(|error| unwritable(&path, &error))?;
        let (file, draft_path) = named.into_parts();
        Ok(Self { draft: BufWriter::new(file), draft_path: Some(draft_path), path })
    }

    /// Puts the file in place, replacing any existing file of that name.
    pub fn commit(self) -> Result<()> {
        let path = self.path.clone();
        self.sync_and_rename().with_context(|| format!("cannot write {}", path.display()))
    }

    fn sync_and_rename(self) -> Result<()> {
        let draft = self.draft.into_inner()?;
        draft.sync_all()?;

        let folder = create_parent_folder(&self.path)?;
        let draft_path = match self.draft_path {
            Some(draft_path) => draft_path,
            None => link_into_folder(&draft, folder)?,
        };
        Ok(draft_path.persist(&self.path)?)
    }
}

/// Gives an unnamed file a draft's name in `folder`. The file cannot get its final name directly,
/// because `linkat` does not replace an existing file.
fn link_into_folder(unnamed: &File, folder: &Path) -> io::Result<TempPath> {
    let source = format!("/proc/self/fd/{}", unnamed.as_raw_fd());
    let link = |name: &Path| Ok(linkat(CWD, &source, CWD, name, AtFlags::SYMLINK_FOLLOW)?);
    Ok(draft_builder(FILE_MODE).make_in(folder, link)?.into_temp_path())
}

impl Write for AtomicFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.draft.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.draft.flush()
    }
}

/// Copies a file atomically.
pub fn copy_file(from: &Path, to: &Path) -> Result<()> {
    let mut source = File::open(from).map_err(|error| unreadable(from, &error))?;
    let mut copy = AtomicFile::create(to)?;
    io::copy(&mut source, &mut copy).with_context(|| format!("cannot write {}", to.display()))?;
    copy.commit()
}

/// Writes a file atomically.
pub fn write_file(path: &Path, bytes: impl AsRef<[u8]>) -> Result<()> {
    write_and_commit(AtomicFile::create(path)?, bytes.as_ref())
}

/// Atomically writes a file that only its owner can read.
pub fn write_private_file(path: &Path, bytes: impl AsRef<[u8]>) -> Result<()> {
    write_and_commit(AtomicFile::with_mode(path, PRIVATE_FILE_MODE)?, bytes.as_ref())
}

fn write_and_commit(mut file: AtomicFile, bytes: &[u8]) -> Result<()> {
    file.write_all(bytes).with_context(|| format!("cannot write {}", file.path.display()))?;
    file.commit()
}

/// Writes `value` atomically, as indented JSON.
pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    write_file(path, serde_json::to_string_pretty(value)? + "\n")
}

/// Lets `fill` write into a hidden draft folder, which then replaces `path` in one step. Drafts
/// that a killed process left for the same path are removed.
pub fn write_folder(path: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let path = resolve_links(path);
    let parent = create_parent_folder(&path)?;

    // The fingerprint of the name tells this path's drafts from the drafts of its siblings.
    let name = path.file_name().unwrap_or_default();
    let prefix = format!("{DRAFT_PREFIX}{}-", Fingerprint::of([name.as_encoded_bytes()]));
    remove_stale_drafts(parent, &prefix);

    let draft = draft_builder(FOLDER_MODE)
        .prefix(&prefix)
        .tempdir_in(parent)
        .map_err(|error| unwritable(&path, &error))?;
    fill(draft.path())?;

    // After an exchange `draft` holds the old folder, which is deleted when `draft` is dropped.
    replace_folder(draft.path(), &path, parent)
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Removes the folders in `parent` whose names start with `prefix`. Failures are ignored, because a
/// stale draft only wastes space.
fn remove_stale_drafts(parent: &Path, prefix: &str) {
    let Ok(entries) = fs::read_dir(parent) else { return };
    for entry in entries.flatten() {
        if entry.file_name().to_string_lossy().starts_with(prefix) {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

/// Moves the folder `draft` to `path`. Both are directly inside `parent`.
fn replace_folder(draft: &Path, path: &Path, parent: &Path) -> io::Result<()> {
    File::open(draft)?.sync_all()?;

    // The exchange fails if there is no old folder. It also fails on NFS, where the old folder has
    // to be moved away first.
    if renameat_with(CWD, draft, CWD, path, RenameFlags::EXCHANGE).is_err() {
        let trash = draft_builder(FOLDER_MODE).tempdir_in(parent)?;
        if path.exists() {
            fs::rename(path, trash.path())?;
        }
        fs::rename(draft, path)?;
    }

    File::open(parent)?.sync_all()
}

/// Removes a folder in one step, so that neither a reader nor a crash finds it partly deleted.
pub fn remove_folder(path: &Path) -> Result<()> {
    let parent = create_parent_folder(path)?;
    let context = || format!("cannot remove {}", path.display());

    // The files are deleted when `trash` is dropped.
    let trash = draft_builder(FOLDER_MODE).tempdir_in(parent).with_context(context)?;
    fs::rename(path, trash.path()).with_context(context)
}

/// Follows `path` while it is a symbolic link, even to a target that does not exist yet. Writing to
/// the result replaces the target and keeps the link.
fn resolve_links(path: &Path) -> PathBuf {
    // Collecting the components drops a trailing slash, with which `read_link` sees no link.
    let mut path: PathBuf = path.components().collect();
    for _ in 0..MAX_LINKS {
        let Ok(target) = fs::read_link(&path) else { break };
        path = path.with_file_name("").join(target).components().collect();
    }
    path
}

/// Makes drafts with the permissions `mode`. Temporary files are private by default, but drafts
/// become results, whose permissions should follow the umask.
fn draft_builder<'a>(mode: u32) -> tempfile::Builder<'a, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(DRAFT_PREFIX).permissions(Permissions::from_mode(mode));
    builder
}

/// Returns the folder that contains `path`, after creating that folder if it is missing.
pub(crate) fn create_parent_folder(path: &Path) -> Result<&Path> {
    let folder = match path.parent() {
        Some(parent) if !parent.as_os_str().is_empty() => parent,
        _ => Path::new("."),
    };
    fs::create_dir_all(folder).map_err(|error| unwritable(path, &error))?;
    Ok(folder)
}
