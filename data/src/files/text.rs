//! Opens a text file, which may be gzipped and may have a byte-order mark, as UTF-8.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::Result;
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

use crate::files::error::{bad_input, unreadable};

/// The most text that one record, or a file that is read whole, may hold.
pub const MAX_RECORD_BYTES: usize = 64 << 20;

/// The first bytes of every gzip file.
const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];

/// How much text [`starts_with_text`] looks at.
const PREFIX_BYTES: u64 = 256;

pub(crate) type TextReader = Box<dyn BufRead + Send>;

/// Streams a file as UTF-8. The file may be gzipped, and is UTF-8 unless a byte-order mark says
/// that it is UTF-16. Invalid UTF-8 is passed on, so that it breaks one record and not the file.
pub(crate) fn decode(mut file: BufReader<File>) -> io::Result<TextReader> {
    let is_gzipped = file.fill_buf()?.starts_with(GZIP_MAGIC);
    let bytes: Box<dyn Read + Send> = if is_gzipped {
        Box::new(BufReader::new(MultiGzDecoder::new(file)))
    } else {
        Box::new(file)
    };

    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
    Ok(Box::new(BufReader::with_capacity(1 << 16, text)))
}

/// Reads a whole text file of up to [`MAX_RECORD_BYTES`]. Line endings become `\n`, as they do in
/// Python's text mode.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes =
        read_prefix(path, MAX_RECORD_BYTES as u64 + 1).map_err(|error| unreadable(path, &error))?;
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

/// Whether the first characters of a file pass `test`. A pipe gives false without being read,
/// because its content can be read only once.
pub fn starts_with_text(path: &Path, test: impl FnOnce(&str) -> bool) -> bool {
    if !path.is_file() {
        return false;
    }
    read_prefix(path, PREFIX_BYTES).is_ok_and(|prefix| test(&String::from_utf8_lossy(&prefix)))
}

/// Reads up to `limit` bytes of a file's decoded text.
fn read_prefix(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let text = decode(BufReader::new(File::open(path)?))?;
    let mut bytes = Vec::new();
    text.take(limit).read_to_end(&mut bytes)?;
    Ok(bytes)
}
