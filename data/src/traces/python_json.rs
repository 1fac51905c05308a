//! JSON spelled as Python's `json.dumps(value, ensure_ascii=False)` spells it. Chat templates
//! are run by Python, so models were trained on Python's spelling.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};

/// Writes JSON data (a `Value`, a `Map`, a string) the way Python does.
pub fn python_json(value: &impl Serialize) -> String {
    let mut text = Vec::new();
    value
        .serialize(&mut Serializer::with_formatter(&mut text, PythonFormatter))
        .expect("JSON data can always be written to memory");
    String::from_utf8_lossy(&text).into_owned()
}

/// Puts a space after each comma and colon, and writes numbers as Python does.
struct PythonFormatter;

impl Formatter for PythonFormatter {
    fn begin_array_value<W: Write + ?Sized>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        out.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: Write + ?Sized>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(out, first)
    }

    fn begin_object_value<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(b": ")
    }

    fn write_number_str<W: Write + ?Sized>(&mut self, out: &mut W, text: &str) -> io::Result<()> {
        match text.parse::<f64>() {
            Ok(number) if text.contains(['.', 'e', 'E']) && number.is_finite() => {
                out.write_all(python_float(number).as_bytes())
            }
            _ if text == "-0" => out.write_all(b"0"),
            _ => out.write_all(text.as_bytes()),
        }
    }
}

/// Rust's `{:?}` picks the same digits and the same notation as Python. Only the exponent differs:
/// Python gives it a sign and at least two digits.
fn python_float(number: f64) -> String {
    let text = format!("{number:?}");
    if let Some((digits, exponent)) = text.split_once('e')
        && let Ok(exponent) = exponent.parse::<i32>()
    {
        return format!("{digits}e{exponent:+03}");
    }
    text
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::python_json;

    #[test]
    fn numbers_and_strings_are_spelled_as_python_spells_them() {
        let source = r#"{"z":[1.0,1.50,1e3,0.00001,0.0001,1e16,1E100,-0,-0.0,
            123456789012345678901234567890],"a":{"é":"\u00e9\n\u0001\/"},"e":[{},[]]}"#;
        // json.dumps(json.loads(source), ensure_ascii=False)
        let expected = concat!(
            r#"{"z": [1.0, 1.5, 1000.0, 1e-05, 0.0001, 1e+16, 1e+100, 0, -0.0, "#,
            r#"123456789012345678901234567890], "a": {"é": "é\n\u0001/"}, "e": [{}, []]}"#,
        );
        assert_eq!(python_json(&serde_json::from_str::<Value>(source).unwrap()), expected);
    }
}
