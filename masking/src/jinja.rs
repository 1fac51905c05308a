//! Runs Jinja templates as transformers does, and offers Rust versions of the Jinja filters that
//! the chat formats must imitate.

use arc_data::traces::python_json;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Kwargs;
use minijinja::{Environment, Error, ErrorKind, Value};
use serde::Serialize;
use serde_json::ser::{PrettyFormatter, Serializer};

/// The date that Llama 3.1's template gives by default. The real date would change prompts daily.
pub(crate) const DATE: &str = "26 Jul 2024";

/// Stops a template that loops forever. The official templates take a few thousand instructions.
const MAX_INSTRUCTIONS: u64 = 1_000_000;

const TEMPLATE_NAME: &str = "template";

/// A compiled chat template, with the filters and functions that transformers provides.
pub(crate) struct Template(Environment<'static>);

impl Template {
    pub(crate) fn compile(source: &str) -> Result<Self, Error> {
        let mut jinja = Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        jinja.set_fuel(Some(MAX_INSTRUCTIONS));
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);

        jinja.add_filter("tojson", to_json);
        // Templates test `tools is iterable`. None is iterable in minijinja, but not in Python.
        jinja.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        jinja.add_function("strftime_now", |_: &str| DATE);
        jinja.add_function("raise_exception", |message: String| -> Result<Value, Error> {
            Err(Error::new(ErrorKind::InvalidOperation, message))
        });

        jinja.add_template_owned(TEMPLATE_NAME, without_generation_blocks(source))?;
        Ok(Self(jinja))
    }

    /// `variables` must hold no numbers: with `arbitrary_precision`, serde_json serializes a number
    /// as an object that holds its digits.
    pub(crate) fn render(&self, variables: &serde_json::Value) -> Result<String, Error> {
        self.0.get_template(TEMPLATE_NAME)?.render(minijinja::value::Serde(variables))
    }
}

/// Replaces transformers' `{% generation %}` blocks, which minijinja lacks, with `{% if true %}`.
/// Such a block only marks the trained text, and writes its body unchanged.
fn without_generation_blocks(source: &str) -> String {
    let mut rewritten = String::new();
    // Every part but the first starts right after a `{%`.
    for part in source.split_inclusive("{%") {
        let statement = part.split_once("%}").map_or("", |(statement, _)| statement);
        let keyword = statement.trim_matches(['-', '+']).trim();
        match keyword {
            "generation" => rewritten += &part.replacen(keyword, "if true", 1),
            "endgeneration" => rewritten += &part.replacen(keyword, "endif", 1),
            _ => rewritten += part,
        }
    }
    rewritten
}

/// The filter `tojson`, which writes what Python's `json.dumps` does.
fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    Ok(match options.get("indent")? {
        Some(indent) => indented_json(value, indent),
        None => python_json(value),
    })
}

/// The filter `tojson(indent=...)`.
pub(crate) fn indented_json(value: &impl Serialize, indent: u8) -> String {
    // Indenting the output of `python_json` keeps Python's spelling of numbers.
    let one_line = python_json(value);
    let reparsed = serde_json::from_str::<serde_json::Value>(&one_line);

    let spaces = vec![b' '; indent.into()];
    let mut indented = Vec::new();
    let mut serializer =
        Serializer::with_formatter(&mut indented, PrettyFormatter::with_indent(&spaces));
    match reparsed.and_then(|value| value.serialize(&mut serializer)) {
        Ok(()) => String::from_utf8_lossy(&indented).into_owned(),
        Err(_) => one_line,
    }
}

/// The filter `trim`. Python counts the four separator characters as whitespace too.
pub(crate) fn trim(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || ('\x1c'..='\x1f').contains(&c))
}

/// Whether `{% if value %}` takes its first branch.
pub(crate) fn is_truthy(value: &serde_json::Value) -> bool {
    match value {
        serde_json::Value::Null => false,
        serde_json::Value::Bool(value) => *value,
        serde_json::Value::Number(number) => number.as_f64() != Some(0.0),
        serde_json::Value::String(text) => !text.is_empty(),
        serde_json::Value::Array(items) => !items.is_empty(),
        serde_json::Value::Object(fields) => !fields.is_empty(),
    }
}

/// A string without quotes, or any other value as JSON.
pub(crate) fn text_or_json(value: &serde_json::Value) -> String {
    value.as_str().map_or_else(|| python_json(value), str::to_owned)
}

/// A line of Jinja that sets a variable, to be put before a template's source.
pub(crate) fn assignment(name: &str, value: &impl Serialize) -> String {
    format!("{{%- set {name} = {} -%}}\n", python_json(value))
}
