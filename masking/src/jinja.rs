//! Jinja as transformers runs it, and those of its filters that the formats imitate.

use arc_data::traces::python_json;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Kwargs;
use minijinja::{Environment, Error, ErrorKind, Value};
use serde::Serialize;
use serde_json::ser::{PrettyFormatter, Serializer};

/// The date that Llama 3.1's template gives by default. A real one would change prompts daily.
pub(crate) const DATE: &str = "26 Jul 2024";

/// Ends a template that loops for ever. The official ones take a few thousand instructions.
const FUEL: u64 = 1_000_000;

const NAME: &str = "template";

pub(crate) struct Template(Environment<'static>);

impl Template {
    pub(crate) fn compile(source: &str) -> Result<Self, Error> {
        let mut jinja = Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        jinja.set_fuel(Some(FUEL));
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_filter("tojson", to_json);
        // minijinja iterates over none, and Python does not. Templates ask this of `tools`.
        jinja.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        jinja.add_function("strftime_now", |_: &str| DATE);
        jinja.add_function("raise_exception", |message: String| -> Result<Value, Error> {
            Err(Error::new(ErrorKind::InvalidOperation, message))
        });
        jinja.add_template_owned(NAME, without_generation_blocks(source))?;
        Ok(Self(jinja))
    }

    /// `variables` must hold no numbers, which serde_json passes on as objects of their digits.
    pub(crate) fn render(&self, variables: &serde_json::Value) -> Result<String, Error> {
        self.0.get_template(NAME)?.render(minijinja::value::Serde(variables))
    }
}

/// transformers' `{% generation %}` marks what is trained, and writes its body as it is.
fn without_generation_blocks(source: &str) -> String {
    let replace = |part: &str| {
        let statement = part.split_once("%}").map_or("", |(statement, _)| statement);
        match statement.trim_matches(['-', '+']).trim() {
            name @ "generation" => part.replacen(name, "if true", 1),
            name @ "endgeneration" => part.replacen(name, "endif", 1),
            _ => part.to_owned(),
        }
    };
    source.split_inclusive("{%").map(replace).collect()
}

fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    Ok(match options.get("indent")? {
        Some(indent) => indented_json(value, indent),
        None => python_json(value),
    })
}

/// The filter `tojson(indent=...)`.
pub(crate) fn indented_json(value: &impl Serialize, indent: u8) -> String {
    // Reading it back keeps Python's spelling of numbers.
    let flat = python_json(value);
    let (spaces, mut text) = (vec![b' '; indent.into()], Vec::new());
    let mut serializer =
        Serializer::with_formatter(&mut text, PrettyFormatter::with_indent(&spaces));
    let value = serde_json::from_str::<serde_json::Value>(&flat);
    match value.and_then(|value| value.serialize(&mut serializer)) {
        Ok(()) => String::from_utf8_lossy(&text).into_owned(),
        Err(_) => flat,
    }
}

/// The filter `trim`. Python counts the four separator characters as whitespace too.
pub(crate) fn trim(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || ('\x1c'..='\x1f').contains(&c))
}

/// What `{% if value %}` decides.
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

/// A string as it is, and other data as JSON.
pub(crate) fn text_or_json(value: &serde_json::Value) -> String {
    value.as_str().map_or_else(|| python_json(value), str::to_owned)
}

/// Sets a variable, as the first line of a template.
pub(crate) fn assignment(name: &str, value: &impl Serialize) -> String {
    format!("{{%- set {name} = {} -%}}\n", python_json(value))
}
