use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, RenameFlags, linkat, renameat_with};
use serde::Serialize;
use tempfile::{NamedTempFile, TempPath};

use crate::files::error::{bad_input, unreadable};
use crate::files::fingerprint::Fingerprint;

/// How the name of a file or folder starts while it is being written.
pub const DRAFT_PREFIX: &str = ".draft-";

/// A file that appears under its name only when it is whole. Dropping it changes nothing.
pub struct AtomicFile {
    draft: BufWriter<File>,
    /// Only on a filesystem without unnamed files, such as NFS. Others lose a draft with the
    /// process, however that ends.
    draft_path: Option<TempPath>,
    path: PathBuf,
}

impl AtomicFile {
    /// Starts the file, and makes the folders above it.
    pub fn create(path: &Path) -> Result<Self> {
        Self::with_mode(path, 0o666)
    }

    fn with_mode(path: &Path, mode: u32) -> Result<Self> {
        let path = &through_links(path);
        if path.exists() && !path.is_file() {
            let message = format!("cannot write {}: it is not an ordinary file", path.display());
            return Err(bad_input(message, "name a file"));
        }
        let (folder, flags) =
            (folder_of(path)?, OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC);
        let (draft, draft_path) = match rustix::fs::open(folder, flags, Mode::from(mode)) {
            Ok(unnamed) => (unnamed.into(), None),
            Err(_) => {
                let named = drafts(mode).tempfile_in(folder).map_err(|e| unwritable(path, &e))?;
                let (file, draft_path) = named.into_parts();
                (file, Some(draft_path))
            }
        };
        Ok(Self { draft: BufWriter::new(draft), draft_path, path: path.to_owned() })
    }

    /// Puts the file in place, over any file of that name.
    pub fn commit(self) -> Result<()> {
        let Self { draft, draft_path, path } = self;
        let commit = || -> Result<()> {
            let draft = draft.into_inner()?;
            draft.sync_all()?;
            // A link cannot replace a file, so it gets a draft's name first.
            let (unnamed, folder) =
                (format!("/proc/self/fd/{}", draft.as_raw_fd()), folder_of(&path)?);
            let link = |to: &Path| Ok(linkat(CWD, &unnamed, CWD, to, AtFlags::SYMLINK_FOLLOW)?);
            let name = || drafts(0o666).make_in(folder, link).map(NamedTempFile::into_temp_path);
            Ok(draft_path.map_or_else(name, Ok)?.persist(&path)?)
        };
        commit().with_context(|| format!("cannot write {}", path.display()))
    }
}

impl Write for AtomicFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.draft.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.draft.flush()
    }
}

pub fn copy_file(from: &Path, to: &Path) -> Result<()> {
    let mut source = File::open(from).map_err(|error| unreadable(from, &error))?;
    let mut copy = AtomicFile::create(to)?;
    io::copy(&mut source, &mut copy).with_context(|| format!("cannot write {}", to.display()))?;
    copy.commit()
}

pub fn write_file(path: &Path, bytes: impl AsRef<[u8]>) -> Result<()> {
    fill(AtomicFile::create(path)?, bytes.as_ref())
}

/// A file that only its owner can read.
pub fn write_private_file(path: &Path, bytes: impl AsRef<[u8]>) -> Result<()> {
    fill(AtomicFile::with_mode(path, 0o600)?, bytes.as_ref())
}

fn fill(mut file: AtomicFile, bytes: &[u8]) -> Result<()> {
    file.write_all(bytes).with_context(|| format!("cannot write {}", file.path.display()))?;
    file.commit()
}

pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    write_file(path, serde_json::to_string_pretty(value)? + "\n")
}

/// Lets `fill` write into a hidden folder, which then takes the place of `path` in one step. The
/// draft that a killed process left for the same path is removed.
pub fn write_folder(path: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let path = &through_links(path);
    let (folder, name) = (folder_of(path)?, path.file_name().unwrap_or_default());
    let prefix = format!("{DRAFT_PREFIX}{}-", Fingerprint::of([name.as_encoded_bytes()]));
    for stale in fs::read_dir(folder).into_iter().flatten().flatten() {
        if stale.file_name().to_string_lossy().starts_with(&prefix) {
            let _ = fs::remove_dir_all(stale.path());
        }
    }
    let draft = drafts(0o777).prefix(&prefix).tempdir_in(folder);
    let draft = draft.map_err(|error| unwritable(path, &error))?;
    fill(draft.path())?;
    let replace = || -> io::Result<()> {
        File::open(draft.path())?.sync_all()?;
        // This fails if there is no old folder, and on NFS, where the old one must go first.
        if renameat_with(CWD, draft.path(), CWD, path, RenameFlags::EXCHANGE).is_err() {
            let old = drafts(0o777).tempdir_in(folder)?;
            if path.exists() {
                fs::rename(path, old.path())?;
            }
            fs::rename(draft.path(), path)?;
        }
        File::open(folder)?.sync_all()
    };
    replace().with_context(|| format!("cannot write {}", path.display()))
}

/// Removes a folder so that a reader, or a crash, finds it whole or not at all.
pub fn remove_folder(path: &Path) -> Result<()> {
    let aside = drafts(0o777).tempdir_in(folder_of(path)?);
    let removed = aside.and_then(|aside| fs::rename(path, aside.path()));
    removed.with_context(|| format!("cannot remove {}", path.display()))
}

/// What a symbolic link points to, even if that does not exist yet. The link itself then stays.
fn through_links(path: &Path) -> PathBuf {
    const MOST_LINKS: usize = 40;
    // Without a trailing slash, which would hide that it is a link.
    let mut path: PathBuf = path.components().collect();
    for _ in 0..MOST_LINKS {
        let Ok(target) = fs::read_link(&path) else { break };
        path = path.with_file_name("").join(target).components().collect();
    }
    path
}

/// Temporary files are private by default; these are results, so the umask decides.
fn drafts<'a>(mode: u32) -> tempfile::Builder<'a, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(DRAFT_PREFIX).permissions(Permissions::from_mode(mode));
    builder
}

pub(crate) fn folder_of(path: &Path) -> Result<&Path> {
    let folder = path.parent().filter(|p| !p.as_os_str().is_empty()).unwrap_or(Path::new("."));
    fs::create_dir_all(folder).map_err(|error| unwritable(path, &error))?;
    Ok(folder)
}

pub(crate) fn unwritable(path: &Path, error: &io::Error) -> anyhow::Error {
    let message = format!("cannot write {}: {error}", path.display());
    bad_input(message, "choose a place that you may write to and that has room")
}
