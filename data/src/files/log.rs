//! Append-only JSON Lines logs that repair themselves after a crash.
//!
//! A line is called torn if it is an unfinished last line, if it contains the zeros that a power
//! cut leaves in unwritten blocks, or if it fails its checksum.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::IgnoredAny;

use crate::files::error::unwritable;
use crate::files::fingerprint::Fingerprint;
use crate::files::write::{AtomicFile, create_parent_folder};

/// The text between a line's own members and the digits of the line's checksum.
const CHECKSUM_KEY: &str = r#","line_checksum":""#;
const CHECKSUM_DIGITS: usize = 16;

/// A JSON Lines file that grows by one complete line at a time.
pub struct JsonLog {
    file: File,
    path: PathBuf,
    /// How many torn lines [`JsonLog::open`] removed.
    torn_lines: usize,
}

impl JsonLog {
    /// Opens or creates the log, and moves its torn lines to `<path>.torn`.
    pub fn open(path: &Path) -> Result<Self> {
        create_parent_folder(path)?;
        let open = || open_for_appending(path).map_err(|error| unwritable(path, &error));
        let mut log = Self { file: open()?, path: path.to_owned(), torn_lines: 0 };
        if !starts_like_a_log(path)? {
            return Ok(log);
        }

        let mut ends_in_newline = true;
        for line in lines_with_endings(path)? {
            let line = line?;
            if is_torn(&line) {
                log.torn_lines += 1;
            }
            ends_in_newline = line.ends_with(b"\n");
        }

        if log.torn_lines > 0 {
            log.move_torn_lines().with_context(|| format!("cannot repair {}", path.display()))?;
            // The repair replaced the file, so the first handle points to a deleted file.
            log.file = open()?;
        } else if !ends_in_newline {
            log.write(b"\n")?;
        }
        Ok(log)
    }

    /// The warning for the user, if [`JsonLog::open`] found torn lines.
    pub fn warning(&self) -> Option<String> {
        if self.torn_lines == 0 {
            return None;
        }
        let count = self.torn_lines;
        Some(format!("torn lines ({count}) are set aside in {}", self.torn_path().display()))
    }

    /// Appends `value` as one line.
    pub fn append(&mut self, value: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(value)? + "\n";
        self.write(line.as_bytes())
    }

    /// Appends `object` with one more member, `line_checksum`, which is the [`Fingerprint`] of the
    /// line's bytes before that member. Use this only for logs that users have no reason to edit.
    pub fn append_with_checksum(&mut self, object: &impl Serialize) -> Result<()> {
        let text = serde_json::to_string(object)?;
        let unclosed_object = text
            .strip_suffix('}')
            .filter(|unclosed| unclosed.len() > 1)
            .context("only an object with members can have a checksum")?;

        let checksum = Fingerprint::of([unclosed_object]);
        let line = format!("{unclosed_object}{CHECKSUM_KEY}{checksum}\"}}\n");
        self.write(line.as_bytes())
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let length_before = self.file.metadata()?.len();
        let written = self.file.write_all(bytes);
        if written.is_err() {
            // A full disk can leave half a line, which must not run into the next line.
            let _ = self.file.set_len(length_before);
        }
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }

    fn torn_path(&self) -> PathBuf {
        self.path.with_added_extension("torn")
    }

    /// Rewrites the log with only its intact lines, and appends the others to the `.torn` file.
    fn move_torn_lines(&self) -> Result<()> {
        let mut intact = AtomicFile::create(&self.path)?;
        let mut torn = open_for_appending(&self.torn_path())?;

        for line in lines_with_endings(&self.path)? {
            let line = line?;
            let destination: &mut dyn Write = if is_torn(&line) { &mut torn } else { &mut intact };
            destination.write_all(line.strip_suffix(b"\n").unwrap_or(&line))?;
            destination.write_all(b"\n")?;
        }
        intact.commit()
    }
}

fn open_for_appending(path: &Path) -> io::Result<File> {
    File::options().append(true).create(true).open(path)
}

/// Whether the file starts as a [`JsonLog`] does: with `{`, or with the zeros of a power cut. Any
/// other file must not be repaired. In UTF-16 or gzip, for example, zero bytes are normal, and the
/// repair would take the whole content for torn lines.
fn starts_like_a_log(path: &Path) -> io::Result<bool> {
    let mut file = BufReader::new(File::open(path)?);
    Ok(match file.fill_buf()? {
        [b'{' | 0] => true,
        [b'{', 1..=255, ..] => true,
        // UTF-16 has single zeros between characters, whereas a power cut leaves a run of zeros.
        [b'{' | 0, 0, 0, ..] => true,
        _ => false,
    })
}

/// The lines of a file. Each line includes its newline, if the line has one.
fn lines_with_endings(
    path: &Path,
) -> io::Result<impl Iterator<Item = io::Result<Vec<u8>>> + use<>> {
    let mut file = BufReader::new(File::open(path)?);
    Ok(std::iter::from_fn(move || {
        let mut line = Vec::new();
        match file.read_until(b'\n', &mut line) {
            Ok(0) => None,
            Ok(_) => Some(Ok(line)),
            Err(error) => Some(Err(error)),
        }
    }))
}

fn is_torn(line: &[u8]) -> bool {
    line.contains(&0) || is_truncated(line) || fails_checksum(line)
}

/// Whether the line lacks its newline and stops in the middle of a JSON value.
fn is_truncated(line: &[u8]) -> bool {
    !line.ends_with(b"\n")
        && serde_json::from_slice::<IgnoredAny>(line).is_err_and(|error| error.is_eof())
}

/// A line without a checksum passes. The lines of format version 1 have no checksums.
fn fails_checksum(line: &[u8]) -> bool {
    let Some(rest) = line.trim_ascii_end().strip_suffix(b"\"}") else { return false };
    let Some((rest, checksum)) = rest.split_last_chunk::<CHECKSUM_DIGITS>() else { return false };
    let Some(unclosed_object) = rest.strip_suffix(CHECKSUM_KEY.as_bytes()) else { return false };

    Fingerprint::of([unclosed_object]).as_bytes() != checksum
}
