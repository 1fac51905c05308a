//! Parses the arguments of a Gemma 4 tool call, such as `{city:<|"|>Oslo<|"|>,days:3}`.
//!
//! The arguments are rewritten as JSON, so that the JSON parser checks them and enforces its
//! limits.

use arc_data::files::parse_json;
use arc_data::traces::python_json;
use serde_json::{Map, Value};

use super::gemma4_notation::QUOTE;
use crate::parse::{Piece, join_pieces};

const PUNCTUATION: [char; 6] = ['{', '}', '[', ']', ',', ':'];

/// Parses the object that starts in `first_text` and continues in the pieces `rest`.
pub(super) fn parse_arguments(
    first_text: &str,
    rest: &[Piece],
) -> Result<Map<String, Value>, String> {
    // The parts alternate: those at odd indexes are the contents of strings.
    let mut parts: Vec<String> = rest.split(|piece| piece.is_tag(QUOTE)).map(join_pieces).collect();
    if parts.len().is_multiple_of(2) {
        return Err("a string has no closing quote".to_owned());
    }
    parts[0].insert_str(0, first_text);

    let mut json = String::new();
    for (index, part) in parts.iter().enumerate() {
        let is_string = index % 2 == 1;
        json += &if is_string { python_json(part) } else { structure_to_json(part) };
    }

    match parse_json(json.as_bytes()) {
        Ok(Value::Object(arguments)) => Ok(arguments),
        _ => Err("the arguments are not written as {KEY:VALUE,KEY:VALUE}".to_owned()),
    }
}

/// Rewrites the text outside strings as JSON, mainly by quoting the keys.
fn structure_to_json(text: &str) -> String {
    let mut json = String::new();
    for part in text.split_inclusive(PUNCTUATION) {
        let (word, punctuation) = part.split_at(part.trim_end_matches(PUNCTUATION).len());
        let word = word.trim();
        let is_key = punctuation == ":" && !word.is_empty();

        // The models sometimes quote a key already, as in JSON.
        if is_key && serde_json::from_str::<String>(word).is_err() {
            json += &format!("{}:", python_json(&word));
        } else if word == "None" {
            // Earlier revisions of the official template write null as `None`.
            json += &format!("null{punctuation}");
        } else {
            json += part;
        }
    }
    json
}
