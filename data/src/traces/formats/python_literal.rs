//! Reads data that was written with Python's `repr` where JSON was meant.

use std::borrow::Cow;
use std::iter::Peekable;
use std::str::Chars;

use serde_json::Value;

use crate::files::parse_json;

/// Parses JSON or, failing that, a Python literal. The flag says whether it was the latter.
pub(super) fn parse_leniently(text: &str) -> Result<(Value, bool), String> {
    parse_json(text.as_bytes()).map(|value| (value, false)).or_else(|cause| {
        let value = respell(text).and_then(|json| parse_json(json.as_bytes()).ok());
        value.map(|value| (value, true)).ok_or(cause)
    })
}

/// Tables and some datasets hold lists and objects as text. Gives the data in either case.
pub(super) fn unpacked(value: &Value) -> Cow<'_, Value> {
    let text = value.as_str().filter(|text| text.trim_start().starts_with(['[', '{']));
    let parsed = text.and_then(|text| parse_leniently(text).ok());
    parsed.map_or(Cow::Borrowed(value), |(value, _)| Cow::Owned(value))
}

/// Spells a Python literal as JSON, whose parser then checks it and enforces the limits.
fn respell(text: &str) -> Option<String> {
    let mut json = String::with_capacity(text.len());
    let mut chars = text.chars().peekable();
    while let Some(c) = chars.next() {
        match c {
            '\'' | '"' => json += &Value::from(string(&mut chars, c)?).to_string(),
            '(' => json.push('['),
            ')' | ']' | '}' => {
                if json.ends_with(',') {
                    json.pop();
                }
                json.push(if c == '}' { c } else { ']' });
            }
            _ if c.is_whitespace() && json.ends_with(',') => {}
            _ if c.is_alphanumeric() || c == '-' => {
                let mut word = String::from(c);
                word.extend(std::iter::from_fn(|| {
                    chars.next_if(|c| c.is_alphanumeric() || matches!(c, '.' | '+' | '-'))
                }));
                match word.as_str() {
                    "True" | "False" => json += &word.to_lowercase(),
                    "None" => json += "null",
                    // Python allows numbers as keys.
                    _ if chars.peek() == Some(&':') && word.parse::<i64>().is_ok() => {
                        json += &format!("\"{word}\"");
                    }
                    _ => json += &word,
                }
            }
            _ => json.push(c),
        }
    }
    Some(json)
}

fn string(chars: &mut Peekable<Chars>, quote: char) -> Option<String> {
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

fn code_point(chars: &mut Peekable<Chars>, digits: usize) -> Option<char> {
    char::from_u32(u32::from_str_radix(&chars.take(digits).collect::<String>(), 16).ok()?)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::parse_leniently;

    #[test]
    fn literals_get_the_values_that_python_gives_them() {
        let literal = r#"{'a': (1, -2.5e-3,), "it's": 'say "True"\n\x41\d\'', 3: [None, False], }"#;
        let expected =
            json!({"a": [1, -2.5e-3], "it's": "say \"True\"\nA\\d'", "3": [null, false]});
        let (value, was_python) = parse_leniently(literal).unwrap();
        assert_eq!(
            (crate::traces::python_json(&value), was_python),
            (crate::traces::python_json(&expected), true)
        );
        for not_a_literal in ["print(1)", "{'a': b}", "{'a': 'cut", "[1 2]"] {
            assert!(parse_leniently(not_a_literal).is_err(), "{not_a_literal}");
        }
    }
}
