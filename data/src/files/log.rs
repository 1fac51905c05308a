use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::IgnoredAny;

use crate::files::fingerprint::Fingerprint;
use crate::files::write::{AtomicFile, folder_of, unwritable};

/// What stands before the last member of a line that has a checksum.
const CHECKSUM_KEY: &str = r#","line_checksum":""#;
const CHECKSUM_DIGITS: usize = 16;

/// A JSON Lines file that grows a whole line at a time.
pub struct JsonLog {
    file: File,
    path: PathBuf,
    torn_lines: usize,
}

impl JsonLog {
    /// Opens or makes the file. Torn lines are moved to a file beside it: an unfinished last one,
    /// any with the zeros that a power cut leaves for unwritten blocks, and any that fails its
    /// checksum.
    pub fn open(path: &Path) -> Result<Self> {
        folder_of(path)?;
        let open = || append_to(path).map_err(|error| unwritable(path, &error));
        let mut log = Self { file: open()?, path: path.to_owned(), torn_lines: 0 };
        let mut ends_in_newline = true;
        for line in lines(path)? {
            let line = line?;
            log.torn_lines += usize::from(is_torn(&line));
            ends_in_newline = line.ends_with(b"\n");
        }
        if log.torn_lines > 0 {
            log.set_aside().with_context(|| format!("cannot repair {}", path.display()))?;
            log.file = open()?;
        } else if !ends_in_newline {
            log.write(b"\n")?;
        }
        Ok(log)
    }

    /// What to tell the user, if opening it found torn lines.
    pub fn warning(&self) -> Option<String> {
        let (count, aside) = (self.torn_lines, self.aside());
        (count > 0).then(|| format!("torn lines ({count}) are set aside in {}", aside.display()))
    }

    pub fn append(&mut self, value: &impl Serialize) -> Result<()> {
        self.write((serde_json::to_string(value)? + "\n").as_bytes())
    }

    /// Appends an object with one more member, `line_checksum`: the [`Fingerprint`] of the bytes
    /// before it. This is for logs that users have no reason to edit.
    pub fn append_with_checksum(&mut self, object: &impl Serialize) -> Result<()> {
        let text = serde_json::to_string(object)?;
        let members = text.strip_suffix('}').filter(|members| members.len() > 1);
        let members = members.context("only an object with members can have a checksum")?;
        let checksum = Fingerprint::of([members]);
        self.write(format!("{members}{CHECKSUM_KEY}{checksum}\"}}\n").as_bytes())
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let length = self.file.metadata()?.len();
        // On a full disk, half a line must not run into the next one.
        let written = self.file.write_all(bytes).inspect_err(|_| drop(self.file.set_len(length)));
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }

    fn aside(&self) -> PathBuf {
        self.path.with_added_extension("torn")
    }

    fn set_aside(&self) -> Result<()> {
        let (mut whole, mut torn) = (AtomicFile::create(&self.path)?, append_to(&self.aside())?);
        for line in lines(&self.path)? {
            let line = line?;
            let out: &mut dyn Write = if is_torn(&line) { &mut torn } else { &mut whole };
            out.write_all(line.strip_suffix(b"\n").unwrap_or(&line))?;
            out.write_all(b"\n")?;
        }
        whole.commit()
    }
}

fn append_to(path: &Path) -> io::Result<File> {
    File::options().append(true).create(true).open(path)
}

/// With their line ends. A file that does not start as ours do has none, and so is left alone.
fn lines(path: &Path) -> io::Result<impl Iterator<Item = io::Result<Vec<u8>>> + use<>> {
    let mut file = BufReader::new(File::open(path)?);
    let is_ours =
        matches!(file.fill_buf()?, [b'{' | 0] | [b'{', 1..=255, ..] | [b'{' | 0, 0, 0, ..]);
    Ok(std::iter::from_fn(move || {
        let mut line = Vec::new();
        let length = is_ours.then(|| file.read_until(b'\n', &mut line))?;
        length.map(|length| (length > 0).then_some(line)).transpose()
    }))
}

fn is_torn(line: &[u8]) -> bool {
    let is_cut = || serde_json::from_slice::<IgnoredAny>(line).is_err_and(|error| error.is_eof());
    line.contains(&0) || (!line.ends_with(b"\n") && is_cut()) || fails_checksum(line)
}

/// A line without one passes, as those of format version 1 do.
fn fails_checksum(line: &[u8]) -> bool {
    let parts = || {
        let (rest, checksum) =
            line.trim_ascii_end().strip_suffix(b"\"}")?.split_last_chunk::<CHECKSUM_DIGITS>()?;
        Some((rest.strip_suffix(CHECKSUM_KEY.as_bytes())?, checksum))
    };
    parts().is_some_and(|(members, checksum)| Fingerprint::of([members]).as_bytes() != checksum)
}
