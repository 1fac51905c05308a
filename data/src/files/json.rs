use std::path::Path;

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::files::error::bad_input;
use crate::files::splitter::Nesting;
use crate::files::text::read_text;

/// How deep the lists and objects of one record may nest.
pub const MAX_NESTING: usize = 100;
/// How many numbers, texts, lists and objects one record may hold. Each takes about 100 bytes.
pub const MAX_VALUES: usize = 4_000_000;

/// Parses a user's JSON, and says why if it cannot. Python's `NaN` and `Infinity` are read as null.
pub fn parse_json(bytes: &[u8]) -> Result<Value, String> {
    let mut nesting = Nesting::default();
    let (mut non_numbers, mut values) = (Vec::new(), 0);
    for (at, &byte) in bytes.iter().enumerate() {
        nesting.feed(byte);
        if nesting.depth > MAX_NESTING {
            return Err(format!("nested more than {MAX_NESTING} levels deep"));
        }
        values +=
            usize::from(matches!(byte, b',' | b'[' | b'{' | b'N' | b'I') && !nesting.in_string);
        if values > MAX_VALUES {
            return Err(format!("it holds more than {} million values", MAX_VALUES / 1_000_000));
        }
        if matches!(byte, b'N' | b'I') && !nesting.in_string {
            non_numbers.push(at);
        }
    }
    let text = str::from_utf8(bytes).map_err(|_| "not UTF-8 text".to_owned())?;
    let parsed = if non_numbers.is_empty() {
        serde_json::from_str(text)
    } else {
        serde_json::from_str(&with_nulls(text, &non_numbers))
    };
    parsed.map_err(invalid_json)
}

pub(crate) fn invalid_json(error: serde_json::Error) -> String {
    format!("invalid JSON: {error}").replace(" at line 1 column", " at column")
}

fn with_nulls(text: &str, starts: &[usize]) -> String {
    let mut mended = String::with_capacity(text.len());
    let mut done = 0;
    for &start in starts {
        let word = ["NaN", "Infinity"].into_iter().find(|word| text[start..].starts_with(word));
        if let Some(word) = word.filter(|_| start >= done) {
            let before = &text[done..start];
            mended.push_str(before.strip_suffix('-').unwrap_or(before));
            mended.push_str("null");
            done = start + word.len();
        }
    }
    mended + &text[done..]
}

/// Reads a user's file that holds one JSON value, as [`parse_json`] does.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    parse_json(read_text(path)?.as_bytes())
        .and_then(|value| {
            serde_path_to_error::deserialize(value).map_err(|error| error.to_string())
        })
        .map_err(|cause| {
            bad_input(format!("{}: {cause}", path.display()), "mend the file, or fetch it again")
        })
}
