use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::IgnoredAny;

use crate::write::{AtomicFile, folder_of, unwritable};

/// A JSON Lines file that grows a whole line at a time.
pub struct JsonLog {
    file: File,
    path: PathBuf,
    torn_lines: usize,
}

impl JsonLog {
    /// Opens or makes the file. Lines that a crash tore are moved to a file beside it: an
    /// unfinished last one, and any with the zeros that a power cut leaves for unwritten blocks.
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
    line.contains(&0) || (!line.ends_with(b"\n") && is_cut())
}
