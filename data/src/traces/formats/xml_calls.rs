//! Reads tool calls that are written as XML-like tags, in stored traces and in sampled turns alike.
//!
//! - Qwen3-Coder and Qwen3.5 write `<function=NAME><parameter=KEY>VALUE</parameter></function>`.
//! - GLM writes `NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>`.

use serde_json::{Map, Number, Value};

use super::fields::elements;
use super::python_literal::parse_data;
use super::tools::parameter_schemas;
use crate::traces::conversation::ToolCall;

const PARAMETER: &str = "<parameter=";
const PARAMETER_END: &str = "</parameter>";

/// How to read an argument for which no schema gives a type.
#[derive(Clone, Copy, PartialEq)]
pub enum Untyped {
    /// As a string.
    Text,
    /// As JSON or a Python literal if the text parses, and otherwise as a string. This suits a
    /// prompt that announces no tools, and so has no schemas.
    Data,
}

/// Whether `text` starts like a call in either notation.
pub(super) fn is_xml_call(text: &str) -> bool {
    let is_name_char = |c: char| c.is_alphanumeric() || matches!(c, '_' | '-' | '.');
    text.starts_with("<function")
        || text.trim_start_matches(is_name_char).trim_start().starts_with("<arg_key>")
}

impl ToolCall {
    /// Reads a call in Qwen's notation. The error says what is wrong with the text.
    pub fn from_xml_text(text: &str, tools: &[Value], untyped: Untyped) -> Result<Self, String> {
        let (name, mut remaining) = split_function_tag(text)
            .ok_or("a call needs <function=NAME> and </function> around its parameters")?;
        let schemas = parameter_schemas(tools, name);

        let mut arguments = Map::new();
        while !remaining.trim_start().is_empty() {
            let (key, after_tag) = take_enclosed(remaining, PARAMETER, ">")
                .ok_or("each argument needs <parameter=NAME> before it")?;
            let end = end_of_value(after_tag, schemas)
                .ok_or_else(|| format!("`{key}` has no {PARAMETER_END} at its end"))?;

            // One newline on each side of the value belongs to the notation.
            let value = &after_tag[..end];
            let value = value.strip_prefix('\n').unwrap_or(value);
            let value = value.strip_suffix('\n').unwrap_or(value);
            arguments.insert(key.to_owned(), read_value(value, &schemas[key], untyped));
            remaining = &after_tag[end + PARAMETER_END.len()..];
        }
        Ok(Self { name: name.to_owned(), arguments })
    }
}

/// Splits `<function=NAME>BODY</function>` into the name and the body.
fn split_function_tag(text: &str) -> Option<(&str, &str)> {
    text.trim().strip_prefix("<function=")?.strip_suffix("</function>")?.split_once('>')
}

/// Reads a call in either notation. `None` if a tag is missing, or other text stands between the
/// tags.
pub(super) fn read_xml_call(text: &str, tools: &[Value]) -> Option<ToolCall> {
    if text.starts_with("<function=") {
        ToolCall::from_xml_text(text, tools, Untyped::Text).ok()
    } else {
        read_glm_call(text, tools)
    }
}

fn read_glm_call(text: &str, tools: &[Value]) -> Option<ToolCall> {
    let (name, mut remaining) = text.split_at(text.find("<arg_key>")?);
    let name = name.trim();
    let schemas = parameter_schemas(tools, name);

    let mut arguments = Map::new();
    while !remaining.trim_start().is_empty() {
        let (key, after_key) = take_enclosed(remaining, "<arg_key>", "</arg_key>")?;
        let (value, after_value) = take_enclosed(after_key, "<arg_value>", "</arg_value>")?;
        arguments.insert(key.to_owned(), read_value(value, &schemas[key], Untyped::Text));
        remaining = after_value;
    }
    Some(ToolCall { name: name.to_owned(), arguments })
}

/// The offset of the `</parameter>` that ends the value at the start of `text`.
///
/// The tags are ordinary text, so a value may contain them. The value therefore ends at the first
/// closing tag that is followed by another parameter or by nothing. If a line before that tag opens
/// another of the tool's parameters, the value was never closed, and the result is `None`.
fn end_of_value(text: &str, schemas: &Value) -> Option<usize> {
    let mut closing_tags = text.match_indices(PARAMETER_END).map(|(offset, _)| offset);
    let end = closing_tags.find(|offset| {
        let after_tag = text[offset + PARAMETER_END.len()..].trim_start();
        after_tag.is_empty() || after_tag.starts_with(PARAMETER)
    })?;

    let opens_known_parameter = |line: &str| {
        let key = line.strip_prefix(PARAMETER).and_then(|rest| rest.strip_suffix('>'));
        key.is_some_and(|key| schemas.get(key).is_some())
    };
    if text[..end].lines().any(opens_known_parameter) { None } else { Some(end) }
}

/// Gives an argument its type. Strings have no quotes in these notations, so only the schema tells
/// `5` from `"5"`.
fn read_value(text: &str, schema: &Value, untyped: Untyped) -> Value {
    if schema.is_null() && untyped == Untyped::Text {
        return text.into();
    }
    if let Some(data) = parse_data(text.trim())
        && is_meant_as_data(&data, schema)
    {
        return data;
    }
    loose_scalar(text.trim(), schema).unwrap_or_else(|| text.into())
}

/// Whether an argument that parses as `data` is meant as that data. The argument is a string
/// instead if the schema allows a string and does not allow the data's type.
fn is_meant_as_data(data: &Value, schema: &Value) -> bool {
    let type_is_allowed = match data {
        // Quotes are part of the string's text.
        Value::String(_) => return false,
        Value::Null => allows(schema, "null"),
        Value::Bool(_) => allows(schema, "boolean"),
        Value::Number(_) => allows(schema, "number") || allows(schema, "integer"),
        Value::Array(_) => allows(schema, "array"),
        Value::Object(_) => allows(schema, "object"),
    };
    type_is_allowed || !allows(schema, "string")
}

/// Reads a scalar that is not valid JSON, such as `007`, `.5` or `FALSE`, if the schema leaves no
/// doubt about its type.
fn loose_scalar(text: &str, schema: &Value) -> Option<Value> {
    if allows(schema, "string") {
        return None;
    }
    if (allows(schema, "integer") || allows(schema, "number"))
        && let Ok(integer) = text.parse::<i64>()
    {
        return Some(integer.into());
    }
    if allows(schema, "number")
        && let Some(number) = text.parse().ok().and_then(Number::from_f64)
    {
        return Some(number.into());
    }
    if allows(schema, "boolean")
        && let Ok(flag) = text.to_lowercase().parse::<bool>()
    {
        return Some(flag.into());
    }
    None
}

/// Whether a JSON schema names `type_name` as a type that the value may have.
fn allows(schema: &Value, type_name: &str) -> bool {
    let mut variants = elements(&schema["anyOf"]).iter().chain(elements(&schema["oneOf"]));
    schema["type"] == type_name
        || elements(&schema["type"]).iter().any(|listed| listed == type_name)
        || variants.any(|variant| allows(variant, type_name))
        || (type_name == "null" && schema["nullable"] == true)
        || (type_name == "string" && elements(&schema["enum"]).iter().any(Value::is_string))
}

/// For a text that starts with `open`, returns the text up to `close` and the text after `close`.
fn take_enclosed<'a>(text: &'a str, open: &str, close: &str) -> Option<(&'a str, &'a str)> {
    text.trim_start().strip_prefix(open)?.split_once(close)
}
