//! Cuts a stream of JSON text into records without parsing them, so that parsing can be
//! spread over cores and a broken record costs only itself. Streaming parsers such as serde_json's
//! stop for good at the first error, and have no limit on a record's size.

use std::io::{self, BufRead, Cursor, Read};

use crate::files::text::{MAX_RECORD_BYTES, Text};

/// A record's text, or the reason why it has none.
pub(crate) type Bytes = Result<Vec<u8>, String>;

/// Follows the brackets and strings of JSON text, a byte at a time.
#[derive(Default)]
pub(crate) struct Nesting {
    pub(crate) depth: usize,
    pub(crate) in_string: bool,
    escaped: bool,
}

impl Nesting {
    pub(crate) fn feed(&mut self, byte: u8) {
        match byte {
            // JSON strings hold no raw newline, so a lost quote does no harm past its line.
            b'\n' => (self.in_string, self.escaped) = (false, false),
            _ if self.escaped => self.escaped = false,
            b'\\' if self.in_string => self.escaped = true,
            b'"' => self.in_string = !self.in_string,
            _ if self.in_string => {}
            b'[' | b'{' => self.depth += 1,
            b']' | b'}' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Layout {
    Lines,
    /// Records that span lines, one after another.
    Values,
    List,
}

pub(crate) struct Splitter {
    text: Text,
    layout: Layout,
    line: u64,
    after_return: bool,
    in_list: bool,
    /// The rest of an oversized record is skipped only once that record has been reported.
    unfinished: Option<Nesting>,
}

impl Splitter {
    /// `named_as_lines` settles the one ambiguous case: a first line that starts a list.
    pub(crate) fn new(mut text: Text, named_as_lines: bool) -> io::Result<Self> {
        // One read may give as little as three bytes.
        let mut start = Vec::new();
        text.by_ref().take(1 << 16).read_to_end(&mut start)?;
        let mut lines = start.trim_ascii_start().split(|&byte| byte == b'\n' || byte == b'\r');
        let first_line = lines.next().unwrap_or_default().trim_ascii_end();
        let mut nesting = Nesting::default();
        first_line.iter().for_each(|&byte| nesting.feed(byte));
        let layout = match first_line {
            b"[" | b"[{" => Layout::List,
            b"{" => Layout::Values,
            _ if named_as_lines => Layout::Lines,
            [b'[', ..] => Layout::List,
            [b'{', ..] if nesting.depth > 0 => Layout::Values,
            _ => Layout::Lines,
        };
        let text = Box::new(Cursor::new(start).chain(text));
        Ok(Self { text, layout, line: 1, after_return: false, in_list: false, unfinished: None })
    }

    /// The next record's first line, and its text.
    pub(crate) fn next(&mut self) -> io::Result<Option<(u64, Bytes)>> {
        if let Some(mut nesting) = self.unfinished.take() {
            while !self.read_on(&mut nesting, &mut Vec::new())? {}
        }
        if !self.skip_to_record()? {
            let unclosed = std::mem::take(&mut self.in_list);
            let cause = || "the file ends before its list is closed".to_owned();
            return Ok(unclosed.then(|| (self.line, Err(cause()))));
        }
        let line = self.line;
        let mut nesting = Nesting::default();
        let mut bytes = Vec::new();
        loop {
            let ended = self.read_on(&mut nesting, &mut bytes)?;
            if bytes.len() > MAX_RECORD_BYTES {
                self.unfinished = (!ended).then_some(nesting);
                let cause = format!("the record is larger than {} MiB", MAX_RECORD_BYTES >> 20);
                return Ok(Some((line, Err(cause))));
            }
            if ended {
                // A list that was cut inside a record is reported once, by that record.
                self.in_list &= nesting.depth == 0;
                return Ok(Some((line, Ok(bytes))));
            }
        }
    }

    /// Passes over what stands between records. False at the end of the file.
    fn skip_to_record(&mut self) -> io::Result<bool> {
        while let Some(&byte) = self.text.fill_buf()?.first() {
            match byte {
                b'[' if self.layout == Layout::List && !self.in_list => self.in_list = true,
                b']' if self.in_list => self.in_list = false,
                // Joined files leave byte-order marks between records; DOS ends a file with 0x1a.
                b' ' | b'\t' | b'\r' | b'\n' | b',' | 0xef | 0xbb | 0xbf | 0x1a => {}
                _ => return Ok(true),
            }
            self.count_line(byte);
            self.text.consume(1);
        }
        Ok(false)
    }

    /// Moves one buffer's worth of the current record into `bytes`. True once the record has ended.
    fn read_on(&mut self, nesting: &mut Nesting, bytes: &mut Vec<u8>) -> io::Result<bool> {
        let buffer = self.text.fill_buf()?;
        let end = if self.layout == Layout::Lines {
            buffer.iter().position(|&byte| byte == b'\n' || byte == b'\r')
        } else {
            let in_list = self.in_list;
            buffer.iter().position(|&byte| {
                let outside = nesting.depth == 0 && !nesting.in_string;
                let ends = outside && (matches!(byte, b',' | b'\n') || (in_list && byte == b']'));
                nesting.feed(byte);
                ends
            })
        };
        let taken = end.unwrap_or(buffer.len());
        let ended = end.is_some() || buffer.is_empty();
        bytes.extend_from_slice(&buffer[..taken]);
        self.text.consume(taken);
        if self.layout == Layout::Lines {
            self.after_return = false;
        } else {
            bytes[bytes.len() - taken..].iter().for_each(|&byte| self.count_line(byte));
        }
        Ok(ended)
    }

    fn count_line(&mut self, byte: u8) {
        self.line += u64::from(byte == b'\r' || (byte == b'\n' && !self.after_return));
        self.after_return = byte == b'\r';
    }
}
