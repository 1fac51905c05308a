//! Cuts a stream of JSON text into records without parsing them, so that parsing can be spread
//! over cores and a broken record does not affect the others. Streaming parsers such as
//! serde_json's stop for good at the first error, and have no limit on a record's size.

use std::io::{self, BufRead, Cursor, Read};

use crate::files::nesting::Nesting;
use crate::files::text::{MAX_RECORD_BYTES, TextReader};

/// How much of the start of a file is searched for the first line, which shows the layout.
const LAYOUT_PROBE_BYTES: u64 = 1 << 16;

/// One record as its file has it.
pub(crate) struct RawRecord {
    /// The line on which the record starts, or its row in a Parquet file. Both count from 1.
    pub(crate) line: u64,
    /// The record's JSON text, or the reason why the record could not be read.
    pub(crate) bytes: Result<Vec<u8>, String>,
}

impl RawRecord {
    /// Stands in for a record of more than [`MAX_RECORD_BYTES`].
    pub(crate) fn too_large(line: u64) -> Self {
        let cause = format!("the record is larger than {} MiB", MAX_RECORD_BYTES >> 20);
        Self { line, bytes: Err(cause) }
    }
}

/// How the records of a file are arranged.
#[derive(Clone, Copy, PartialEq)]
enum Layout {
    /// JSON Lines: each line is a record.
    Lines,
    /// One or more top-level values, each of which may span several lines.
    Values,
    /// A top-level list, whose elements are the records.
    List,
}

impl Layout {
    /// A first line such as `[1, 2]` could be a whole list or one record of JSON Lines.
    /// `named_as_lines`, which the file's extension gives, decides such cases.
    fn from_first_line(first_line: &[u8], named_as_lines: bool) -> Self {
        let mut nesting = Nesting::default();
        for &byte in first_line {
            nesting.feed(byte);
        }

        match first_line {
            b"[" | b"[{" => Self::List,
            b"{" => Self::Values,
            _ if named_as_lines => Self::Lines,
            [b'[', ..] => Self::List,
            [b'{', ..] if nesting.depth > 0 => Self::Values,
            _ => Self::Lines,
        }
    }
}

fn is_line_end(byte: u8) -> bool {
    matches!(byte, b'\n' | b'\r')
}

/// Counts the lines of a text that arrives in pieces. A line ends with LF, CRLF or CR.
#[derive(Default)]
struct LineCounter {
    ended_lines: u64,
    follows_carriage_return: bool,
}

impl LineCounter {
    fn feed(&mut self, text: &[u8]) {
        for &byte in text {
            let completes_crlf = byte == b'\n' && self.follows_carriage_return;
            self.ended_lines += u64::from(is_line_end(byte) && !completes_crlf);
            self.follows_carriage_return = byte == b'\r';
        }
    }

    /// The line of the next byte, from 1.
    fn current(&self) -> u64 {
        1 + self.ended_lines
    }
}

/// Reads the records of a JSON or JSON Lines file one at a time.
pub(crate) struct Splitter {
    text: TextReader,
    layout: Layout,
    lines: LineCounter,
    /// Whether the reader is between the brackets of a top-level list.
    in_list: bool,
    /// The nesting at the point where an oversized record was abandoned. The rest of that record
    /// is skipped only after the record has been reported.
    abandoned: Option<Nesting>,
}

impl Splitter {
    /// `named_as_lines` says whether the file has the extension of JSON Lines.
    pub(crate) fn new(mut text: TextReader, named_as_lines: bool) -> io::Result<Self> {
        // `fill_buf` would not do here, because one read may give as little as three bytes.
        let mut start = Vec::new();
        text.by_ref().take(LAYOUT_PROBE_BYTES).read_to_end(&mut start)?;

        let mut lines = start.trim_ascii_start().split(|&byte| is_line_end(byte));
        let first_line = lines.next().unwrap_or_default().trim_ascii_end();
        let layout = Layout::from_first_line(first_line, named_as_lines);

        let text = Box::new(Cursor::new(start).chain(text));
        Ok(Self { text, layout, lines: LineCounter::default(), in_list: false, abandoned: None })
    }

    /// The next record, or `None` at the end of the file.
    pub(crate) fn next(&mut self) -> io::Result<Option<RawRecord>> {
        if let Some(mut nesting) = self.abandoned.take() {
            while !self.read_chunk(&mut nesting, &mut Vec::new())? {}
        }

        if self.skip_to_record()? {
            return self.read_record().map(Some);
        }

        if self.in_list {
            self.in_list = false;
            let cause = "the file ends before its list is closed".to_owned();
            return Ok(Some(RawRecord { line: self.lines.current(), bytes: Err(cause) }));
        }
        Ok(None)
    }

    /// Skips whitespace, commas and the brackets of a top-level list. Returns false at the end of
    /// the file.
    fn skip_to_record(&mut self) -> io::Result<bool> {
        while let Some(&byte) = self.text.fill_buf()?.first() {
            match byte {
                b'[' if self.layout == Layout::List && !self.in_list => self.in_list = true,
                b']' if self.in_list => self.in_list = false,
                b' ' | b'\t' | b'\r' | b'\n' | b',' => {}
                // Joining files leaves their byte-order marks, and on Windows a final Ctrl-Z.
                0xEF | 0xBB | 0xBF | 0x1A => {}
                _ => return Ok(true),
            }
            self.lines.feed(&[byte]);
            self.text.consume(1);
        }
        Ok(false)
    }

    /// Reads the record that starts at the next byte.
    fn read_record(&mut self) -> io::Result<RawRecord> {
        let line = self.lines.current();
        let mut nesting = Nesting::default();
        let mut bytes = Vec::new();

        loop {
            let has_ended = self.read_chunk(&mut nesting, &mut bytes)?;
            if bytes.len() > MAX_RECORD_BYTES {
                if !has_ended {
                    self.abandoned = Some(nesting);
                }
                return Ok(RawRecord::too_large(line));
            }
            if has_ended {
                break;
            }
        }

        // If the file ends inside a record, that record fails to parse. The unclosed list around
        // the record is not reported as a second error.
        if nesting.depth > 0 {
            self.in_list = false;
        }
        Ok(RawRecord { line, bytes: Ok(bytes) })
    }

    /// Moves up to one buffer of the current record into `bytes`. Returns true once the record has
    /// ended.
    fn read_chunk(&mut self, nesting: &mut Nesting, bytes: &mut Vec<u8>) -> io::Result<bool> {
        let buffer = self.text.fill_buf()?;
        let end = if self.layout == Layout::Lines {
            buffer.iter().position(|&byte| is_line_end(byte))
        } else {
            end_of_value(buffer, nesting, self.in_list)
        };
        let has_ended = end.is_some() || buffer.is_empty();

        let length = end.unwrap_or(buffer.len());
        let chunk = &buffer[..length];
        bytes.extend_from_slice(chunk);
        // A record of JSON Lines has no line end inside it, so its last byte is all that counts.
        let is_one_line = self.layout == Layout::Lines;
        self.lines.feed(if is_one_line { &chunk[length.saturating_sub(1)..] } else { chunk });

        self.text.consume(length);
        Ok(has_ended)
    }
}

/// The offset of the separator that follows the current JSON value, if `buffer` contains it.
/// Advances `nesting` over the bytes that were examined.
fn end_of_value(buffer: &[u8], nesting: &mut Nesting, in_list: bool) -> Option<usize> {
    for (offset, &byte) in buffer.iter().enumerate() {
        let is_outside_value = nesting.depth == 0 && !nesting.in_string;
        let is_separator = matches!(byte, b',' | b'\n') || (in_list && byte == b']');
        nesting.feed(byte);
        if is_outside_value && is_separator {
            return Some(offset);
        }
    }
    None
}
