//! Calls in tags, in a stored trace and in a sampled turn alike. Qwen3-Coder and Qwen3.5 write
//! `<function=NAME><parameter=KEY>VALUE</parameter>`, and GLM writes
//! `NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>`.

use serde_json::{Map, Number, Value};

use super::python_literal::parse_leniently;
use crate::traces::conversation::ToolCall;

const PARAMETER: &str = "<parameter=";
const PARAMETER_END: &str = "</parameter>";

/// What a value is taken for where no schema gives its type.
#[derive(Clone, Copy, PartialEq)]
pub enum Untyped {
    Text,
    /// Data if it spells any. A prompt that announces no tools has no schemas for them.
    Data,
}

pub(super) fn is_xml_call(text: &str) -> bool {
    let is_name = |c: char| c.is_alphanumeric() || matches!(c, '_' | '-' | '.');
    text.starts_with("<function")
        || text.trim_start_matches(is_name).trim_start().starts_with("<arg_key>")
}

impl ToolCall {
    /// Reads Qwen's notation, or says what is wrong with it.
    pub fn from_xml_text(text: &str, tools: &[Value], untyped: Untyped) -> Result<Self, String> {
        let function = text
            .trim()
            .strip_prefix("<function=")
            .and_then(|text| text.strip_suffix("</function>"));
        let (name, mut rest) = function
            .and_then(|function| function.split_once('>'))
            .ok_or("a call needs <function=NAME> and </function> around its parameters")?;
        let schemas = parameter_schemas(tools, name);
        let mut arguments = Map::new();
        while !rest.trim_start().is_empty() {
            let (key, after) = between(rest, PARAMETER, ">")
                .ok_or("each argument needs <parameter=NAME> before it")?;
            let end = end_of_value(after, schemas);
            let end = end.ok_or_else(|| format!("`{key}` has no {PARAMETER_END} at its end"))?;
            // One newline on each side is the format's.
            let value = after[..end].strip_prefix('\n').unwrap_or(&after[..end]);
            let value = value.strip_suffix('\n').unwrap_or(value);
            arguments.insert(key.to_owned(), read_value(value, &schemas[key], untyped));
            rest = &after[end + PARAMETER_END.len()..];
        }
        Ok(Self { name: name.to_owned(), arguments })
    }
}

/// Either notation. `None` if a tag is missing or other text stands between them.
pub(super) fn read_xml_call(text: &str, tools: &[Value]) -> Option<ToolCall> {
    if text.starts_with("<function=") {
        return ToolCall::from_xml_text(text, tools, Untyped::Text).ok();
    }
    let (name, mut rest) = text.split_at(text.find("<arg_key>")?);
    let schemas = parameter_schemas(tools, name.trim());
    let mut arguments = Map::new();
    while !rest.trim_start().is_empty() {
        let (key, after) = between(rest, "<arg_key>", "</arg_key>")?;
        let (value, after) = between(after, "<arg_value>", "</arg_value>")?;
        arguments.insert(key.to_owned(), read_value(value, &schemas[key], Untyped::Text));
        rest = after;
    }
    Some(ToolCall { name: name.trim().to_owned(), arguments })
}

/// These tags are ordinary text, so a value may hold them. It ends where the call can go on. One
/// that runs into a line with another of the tool's parameters was never closed.
fn end_of_value(text: &str, schemas: &Value) -> Option<usize> {
    let mut ends = text.match_indices(PARAMETER_END).map(|(at, _)| at);
    let end = ends.find(|at| {
        let next = text[at + PARAMETER_END.len()..].trim_start();
        next.is_empty() || next.starts_with(PARAMETER)
    })?;
    let opens_another = |line: &str| {
        let key = line.strip_prefix(PARAMETER).and_then(|rest| rest.strip_suffix('>'));
        key.is_some_and(|key| schemas.get(key).is_some())
    };
    (!text[..end].lines().any(opens_another)).then_some(end)
}

fn parameter_schemas<'a>(tools: &'a [Value], name: &str) -> &'a Value {
    let tool = tools.iter().map(|tool| &tool["function"]).find(|tool| tool["name"] == name);
    tool.map_or(&Value::Null, |tool| &tool["parameters"]["properties"])
}

/// Strings have no quotes, so only the schema tells `5` from `"5"`. Where it allows a string and
/// not the data that the text spells, it is a string.
fn read_value(text: &str, schema: &Value, untyped: Untyped) -> Value {
    if schema.is_null() && untyped == Untyped::Text {
        return text.into();
    }
    let is_meant = |data: &Value| {
        let kinds: &[&str] = match data {
            Value::String(_) => return false,
            Value::Null => &["null"],
            Value::Bool(_) => &["boolean"],
            Value::Number(_) => &["number", "integer"],
            Value::Array(_) => &["array"],
            Value::Object(_) => &["object"],
        };
        !allows(schema, "string") || kinds.iter().any(|kind| allows(schema, kind))
    };
    let data = parse_leniently(text.trim()).ok().map(|(value, _)| value);
    data.filter(is_meant)
        .or_else(|| loose_scalar(text.trim(), schema))
        .unwrap_or_else(|| text.into())
}

/// Such as `007`, `.5` or `FALSE`, where the schema leaves no doubt.
fn loose_scalar(text: &str, schema: &Value) -> Option<Value> {
    let wants = |kind: &str| allows(schema, kind) && !allows(schema, "string");
    let integer = text.parse::<i64>().ok().filter(|_| wants("integer") || wants("number"));
    let number = text.parse().ok().and_then(Number::from_f64).filter(|_| wants("number"));
    let flag = text.to_lowercase().parse::<bool>().ok().filter(|_| wants("boolean"));
    integer.map(Value::from).or(number.map(Value::from)).or(flag.map(Value::from))
}

fn allows(schema: &Value, kind: &str) -> bool {
    let any_of = |key: &str| schema[key].as_array().into_iter().flatten();
    schema["type"] == kind
        || any_of("type").any(|listed| listed == kind)
        || any_of("anyOf").chain(any_of("oneOf")).any(|variant| allows(variant, kind))
        || (kind == "null" && schema["nullable"] == true)
        || (kind == "string" && any_of("enum").any(Value::is_string))
}

fn between<'a>(text: &'a str, open: &str, close: &str) -> Option<(&'a str, &'a str)> {
    text.trim_start().strip_prefix(open)?.split_once(close)
}
