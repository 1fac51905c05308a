use std::borrow::Cow;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::Result;
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

use crate::files::error::{bad_input, unreadable};

/// The most text that one record, or a file that is read whole, may hold.
pub const MAX_RECORD_BYTES: usize = 64 << 20;

pub(crate) type Text = Box<dyn BufRead + Send>;

/// A file's bytes as UTF-8, after gzip and whatever encoding a byte-order mark names.
/// Invalid UTF-8 passes through, so that it costs one record and not the file.
pub(crate) fn decode(mut bytes: BufReader<File>) -> io::Result<Text> {
    let bytes: Text = if bytes.fill_buf()?.starts_with(&[0x1f, 0x8b]) {
        Box::new(BufReader::new(MultiGzDecoder::new(bytes)))
    } else {
        Box::new(bytes)
    };
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
    Ok(Box::new(BufReader::with_capacity(1 << 16, text)))
}

/// Reads a whole text file of up to [`MAX_RECORD_BYTES`], with its line ends turned into `\n`.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| decode(BufReader::new(file)))
        .and_then(|text| text.take(MAX_RECORD_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| unreadable(path, &error))?;
    if bytes.len() > MAX_RECORD_BYTES {
        let message = format!("{} is larger than {} MiB", path.display(), MAX_RECORD_BYTES >> 20);
        return Err(bad_input(message, "check that this is the file you meant"));
    }
    let text = String::from_utf8(bytes).map_err(|error| {
        let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = 1 + valid.iter().filter(|&&byte| byte == b'\n').count();
        bad_input(format!("{}:{line}: not UTF-8 text", path.display()), "save the file as UTF-8")
    })?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Whether the first characters of a file pass `test`. False for a pipe, which can be read once.
pub fn starts_with_text(path: &Path, test: impl FnOnce(&str) -> bool) -> bool {
    let mut start = Vec::new();
    path.is_file()
        && File::open(path)
            .and_then(|file| decode(BufReader::new(file))?.take(256).read_to_end(&mut start))
            .is_ok_and(|_| test(&String::from_utf8_lossy(&start)))
}

/// Escapes a terminal's control characters.
pub fn printable(text: &str) -> Cow<'_, str> {
    let steers = |c: char| {
        let reorders = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        reorders || (c.is_control() && c != '\n' && c != '\t')
    };
    if !text.contains(steers) {
        return Cow::Borrowed(text);
    }
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if steers(c) {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    Cow::Owned(safe)
}
