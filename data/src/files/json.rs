//! Parses users' JSON, with limits on its size and with Python's `NaN` and `Infinity` allowed.

use std::path::Path;

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::files::error::bad_input;
use crate::files::nesting::Nesting;
use crate::files::text::read_text;

/// How deep the lists and objects of one record may nest.
pub const MAX_NESTING: usize = 100;
/// How many numbers, strings, lists and objects one record may hold. Each parsed value takes about
/// 100 bytes of memory.
pub const MAX_VALUES: usize = 4_000_000;

/// The words that Python's `json` module writes for floats that JSON cannot express.
const NON_FINITE_WORDS: [&str; 2] = ["NaN", "Infinity"];

/// Parses a user's JSON. Python's `NaN` and `Infinity` are read as null. The error is a sentence
/// for the user.
pub fn parse_json(bytes: &[u8]) -> Result<Value, String> {
    let non_finite_offsets = scan(bytes)?;
    let text = str::from_utf8(bytes).map_err(|_| "not UTF-8 text".to_owned())?;

    let parsed = if non_finite_offsets.is_empty() {
        serde_json::from_str(text)
    } else {
        serde_json::from_str(&replace_non_finite_with_null(text, &non_finite_offsets))
    };
    parsed.map_err(invalid_json)
}

/// Reads a user's file that holds one JSON value, with the rules of [`parse_json`].
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let invalid = |cause: String| {
        bad_input(format!("{}: {cause}", path.display()), "fix the file, or download it again")
    };

    let text = read_text(path)?;
    let value = parse_json(text.as_bytes()).map_err(invalid)?;
    serde_path_to_error::deserialize(value).map_err(|error| invalid(error.to_string()))
}

/// Describes a syntax error. "Line 1" is left out, because that line is counted within the record
/// and would contradict the record's line in its file.
pub(crate) fn invalid_json(error: serde_json::Error) -> String {
    format!("invalid JSON: {error}").replace(" at line 1 column", " at column")
}

/// Enforces [`MAX_NESTING`] and [`MAX_VALUES`] before any value is allocated. Returns the offsets
/// at which one of [`NON_FINITE_WORDS`] may start: those of each `N` and `I` outside strings.
fn scan(bytes: &[u8]) -> Result<Vec<usize>, String> {
    let mut nesting = Nesting::default();
    let mut value_count = 0;
    let mut non_finite_offsets = Vec::new();

    for (offset, &byte) in bytes.iter().enumerate() {
        nesting.feed(byte);
        if nesting.depth > MAX_NESTING {
            return Err(format!("nested more than {MAX_NESTING} levels deep"));
        }
        if nesting.in_string {
            continue;
        }

        // A value follows each comma or opening bracket. `N` and `I` count too, so that the limit
        // also bounds the list of offsets.
        value_count += usize::from(matches!(byte, b',' | b'[' | b'{' | b'N' | b'I'));
        if value_count > MAX_VALUES {
            let millions = MAX_VALUES / 1_000_000;
            return Err(format!("the JSON holds more than {millions} million values"));
        }
        if matches!(byte, b'N' | b'I') {
            non_finite_offsets.push(offset);
        }
    }
    Ok(non_finite_offsets)
}

/// Writes `null` in place of each of [`NON_FINITE_WORDS`] that starts at one of `offsets`. The
/// minus sign of `-Infinity` is removed too.
fn replace_non_finite_with_null(text: &str, offsets: &[usize]) -> String {
    let mut replaced = String::with_capacity(text.len());
    let mut copied_up_to = 0;

    for &offset in offsets {
        // The second `N` of `NaN` lies inside a word that was already replaced.
        if offset < copied_up_to {
            continue;
        }
        let rest = &text[offset..];
        let Some(word) = NON_FINITE_WORDS.into_iter().find(|word| rest.starts_with(word)) else {
            continue;
        };

        let before = &text[copied_up_to..offset];
        replaced.push_str(before.strip_suffix('-').unwrap_or(before));
        replaced.push_str("null");
        copied_up_to = offset + word.len();
    }

    replaced.push_str(&text[copied_up_to..]);
    replaced
}
