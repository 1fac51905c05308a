//! Parses data that is stored as text: JSON, or Python's `repr` where JSON was meant.

use std::borrow::Cow;
use std::iter::Peekable;
use std::str::Chars;

use serde_json::Value;

use crate::files::parse_json;

/// The notation in which a text turned out to be written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Syntax {
    Json,
    Python,
}

/// Parses JSON or, failing that, a Python literal. If both fail, the error is the JSON parser's.
pub(super) fn parse_leniently(text: &str) -> Result<(Value, Syntax), String> {
    let json_error = match parse_json(text.as_bytes()) {
        Ok(value) => return Ok((value, Syntax::Json)),
        Err(cause) => cause,
    };
    if let Some(json) = python_to_json(text)
        && let Ok(value) = parse_json(json.as_bytes())
    {
        return Ok((value, Syntax::Python));
    }
    Err(json_error)
}

/// [`parse_leniently`] for callers that need neither the syntax nor the error.
pub(super) fn parse_data(text: &str) -> Option<Value> {
    parse_leniently(text).ok().map(|(value, _)| value)
}

/// Tables and some datasets hold lists and objects as text. This parses such a text, and returns
/// any other value as it is.
pub(super) fn unpacked(value: &Value) -> Cow<'_, Value> {
    if let Value::String(text) = value
        && text.trim_start().starts_with(['[', '{'])
        && let Some(parsed) = parse_data(text)
    {
        return Cow::Owned(parsed);
    }
    Cow::Borrowed(value)
}

/// Rewrites a Python literal as JSON. The JSON parser then checks the syntax and enforces the
/// limits.
fn python_to_json(text: &str) -> Option<String> {
    let mut json = String::with_capacity(text.len());
    let mut chars = text.chars().peekable();
    while let Some(c) = chars.next() {
        match c {
            '\'' | '"' => json += &Value::from(read_string(&mut chars, c)?).to_string(),
            // A tuple becomes a list.
            '(' => json.push('['),
            ')' | ']' | '}' => {
                // JSON allows no trailing comma.
                if json.ends_with(',') {
                    json.pop();
                }
                json.push(if c == '}' { '}' } else { ']' });
            }
            // White space after a comma is dropped, so that the arm above sees a trailing comma.
            _ if c.is_whitespace() && json.ends_with(',') => {}
            _ if c.is_alphanumeric() || c == '-' => {
                let word = read_word(&mut chars, c);
                let is_key = chars.peek() == Some(&':');
                match word.as_str() {
                    "True" => json += "true",
                    "False" => json += "false",
                    "None" => json += "null",
                    // Python allows integers as keys, and JSON needs quotes around them.
                    _ if is_key && word.parse::<i64>().is_ok() => json += &format!("\"{word}\""),
                    _ => json += &word,
                }
            }
            _ => json.push(c),
        }
    }
    Some(json)
}

/// Reads the rest of a name or a number that starts with `first`.
fn read_word(chars: &mut Peekable<Chars>, first: char) -> String {
    let mut word = String::from(first);
    while let Some(c) = chars.next_if(|c| c.is_alphanumeric() || matches!(c, '.' | '+' | '-')) {
        word.push(c);
    }
    word
}

/// Reads a string literal after its opening `quote`, and resolves its escapes.
fn read_string(chars: &mut Peekable<Chars>, quote: char) -> Option<String> {
    let mut text = String::new();
    loop {
        match chars.next()? {
            c if c == quote => return Some(text),
            '\\' => match chars.next()? {
                'n' => text.push('\n'),
                'r' => text.push('\r'),
                't' => text.push('\t'),
                'b' => text.push('\u{8}'),
                'f' => text.push('\u{c}'),
                'x' => text.push(code_point(chars, 2)?),
                'u' => text.push(code_point(chars, 4)?),
                'U' => text.push(code_point(chars, 8)?),
                c @ ('\\' | '\'' | '"') => text.push(c),
                // Python keeps an escape that it does not know, such as a regex's `\d`.
                c => text.extend(['\\', c]),
            },
            c => text.push(c),
        }
    }
}

/// Reads the hexadecimal digits of an escape as a character.
fn code_point(chars: &mut Peekable<Chars>, digits: usize) -> Option<char> {
    let hexadecimal: String = chars.take(digits).collect();
    char::from_u32(u32::from_str_radix(&hexadecimal, 16).ok()?)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{Syntax, parse_leniently};
    use crate::traces::python_json;

    #[test]
    fn literals_get_the_values_that_python_gives_them() {
        let literal = r#"{'a': (1, -2.5e-3,), "it's": 'say "True"\n\x41\d\'', 3: [None, False], }"#;
        let expected =
            json!({"a": [1, -2.5e-3], "it's": "say \"True\"\nA\\d'", "3": [null, false]});
        let (value, syntax) = parse_leniently(literal).unwrap();
        assert_eq!(python_json(&value), python_json(&expected));
        assert_eq!(syntax, Syntax::Python);

        for not_a_literal in ["print(1)", "{'a': b}", "{'a': 'cut", "[1 2]"] {
            assert!(parse_leniently(not_a_literal).is_err(), "{not_a_literal}");
        }
    }
}
