use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;
use tempfile::NamedTempFile;

use crate::error::bad_input;

/// How the name of a file or folder starts while it is being written.
pub const DRAFT_PREFIX: &str = ".draft-";

/// A file that appears under its name only when it is whole. Dropping it changes nothing.
pub struct AtomicFile {
    draft: BufWriter<NamedTempFile>,
    path: PathBuf,
}

impl AtomicFile {
    /// Starts the file, and makes the folders above it.
    pub fn create(path: &Path) -> Result<Self> {
        if path.exists() && !path.is_file() {
            let message = format!("cannot write {}: it is not an ordinary file", path.display());
            return Err(bad_input(message, "name a file"));
        }
        let draft =
            drafts(0o666).tempfile_in(folder_of(path)?).map_err(|e| unwritable(path, &e))?;
        Ok(Self { draft: BufWriter::new(draft), path: path.to_owned() })
    }

    /// Puts the file in place, over any file of that name.
    pub fn commit(self) -> Result<()> {
        let commit = |draft: BufWriter<NamedTempFile>| -> io::Result<()> {
            let draft = draft.into_inner()?;
            draft.as_file().sync_all()?;
            draft.persist(&self.path)?;
            Ok(())
        };
        commit(self.draft).with_context(|| format!("cannot write {}", self.path.display()))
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

pub fn write_file(path: &Path, bytes: impl AsRef<[u8]>) -> Result<()> {
    let mut file = AtomicFile::create(path)?;
    file.write_all(bytes.as_ref()).with_context(|| format!("cannot write {}", path.display()))?;
    file.commit()
}

pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    write_file(path, serde_json::to_string_pretty(value)? + "\n")
}

/// Lets `fill` write into a hidden folder, which then takes the place of `path` in one step.
pub fn write_folder(path: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let folder = folder_of(path)?;
    let draft = drafts(0o777).tempdir_in(folder).map_err(|error| unwritable(path, &error))?;
    fill(draft.path())?;
    let replace = || -> io::Result<()> {
        // A folder cannot be renamed over another, so the old one is renamed first.
        let old = drafts(0o777).tempdir_in(folder)?;
        if path.exists() {
            fs::rename(path, old.path())?;
        }
        fs::rename(draft.path(), path)?;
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

/// A JSON Lines file that grows a whole line at a time.
pub struct JsonLog {
    file: File,
    path: PathBuf,
}

impl JsonLog {
    /// Opens or makes the file. A last line that a crash left unfinished is removed.
    pub fn open(path: &Path) -> Result<Self> {
        folder_of(path)?;
        let opened = File::options().read(true).append(true).create(true).open(path);
        let mut file = opened.map_err(|error| unwritable(path, &error))?;
        mend_last_line(&mut file).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self { file, path: path.to_owned() })
    }

    pub fn append(&mut self, value: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(value)? + "\n";
        let written = self.file.write_all(line.as_bytes());
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }
}

fn mend_last_line(file: &mut File) -> io::Result<()> {
    let length = file.metadata()?.len();
    let mut window = 1;
    let (start, last_line) = loop {
        let start = length.saturating_sub(window);
        let mut tail = Vec::new();
        file.seek(SeekFrom::Start(start))?;
        file.read_to_end(&mut tail)?;
        match tail.iter().rposition(|&byte| byte == b'\n') {
            Some(end) => break (start + end as u64 + 1, tail.split_off(end + 1)),
            None if start == 0 => break (0, tail),
            None => window *= 64,
        }
    };
    // Only the start of an object can be ours. Anything else merely lacks its line end.
    match serde_json::from_slice::<serde::de::IgnoredAny>(&last_line) {
        _ if last_line.is_empty() => Ok(()),
        Err(error) if error.is_eof() && last_line.starts_with(b"{") => file.set_len(start),
        _ => file.write_all(b"\n"),
    }
}

/// Temporary files are private by default; these are results, so the umask decides.
fn drafts(mode: u32) -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(DRAFT_PREFIX).permissions(Permissions::from_mode(mode));
    builder
}

fn folder_of(path: &Path) -> Result<&Path> {
    let folder = path.parent().filter(|p| !p.as_os_str().is_empty()).unwrap_or(Path::new("."));
    fs::create_dir_all(folder).map_err(|error| unwritable(path, &error))?;
    Ok(folder)
}

fn unwritable(path: &Path, error: &io::Error) -> anyhow::Error {
    let message = format!("cannot write {}: {error}", path.display());
    bad_input(message, "choose a place that you may write to and that has room")
}
