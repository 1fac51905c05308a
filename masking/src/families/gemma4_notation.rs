//! Writes tool schemas and the arguments of tool calls in Gemma 4's notation.
//!
//! The notation is like JSON with sorted, unquoted keys. A control token takes the place of the
//! quotation mark, so nothing in a string is escaped: `{city:<|"|>Oslo<|"|>,days:3}`.

use arc_data::traces::python_json;
use serde_json::{Map, Value};

use crate::builder::TokenBuilder;
use crate::jinja::{is_truthy, text_or_json};
use crate::tokens::Role;

pub(super) const QUOTE: &str = "<|\"|>";

/// If an object's schema has no `properties`, the official template treats each of its keys as a
/// property, except these.
const SCHEMA_KEYWORDS: [&str; 5] = ["description", "type", "properties", "required", "nullable"];

/// A value in the notation, ready to be written.
pub(super) enum Notation {
    /// An unquoted key, a number, a boolean or null.
    Bare(String),
    Quoted(String),
    List(Vec<Notation>),
    /// Pairs of a key and a value, in the order in which they are written.
    Object(Vec<(Notation, Notation)>),
}

/// How an object's keys are written: bare in a tool call, and quoted in the data inside a schema.
#[derive(Clone, Copy)]
enum KeyStyle {
    Bare,
    Quoted,
}

impl Notation {
    /// The arguments of a tool call.
    pub(super) fn arguments(arguments: &Map<String, Value>) -> Self {
        Self::json_object(arguments, KeyStyle::Bare)
    }

    /// The parts of a function's schema that the official template keeps, in the template's order.
    pub(super) fn declaration(function: &Value) -> Self {
        let description = function["description"].as_str().unwrap_or_default();
        let parameters = &function["parameters"];
        let response = &function["response"];
        Self::object([
            ("description", Some(Self::Quoted(description.to_owned()))),
            ("parameters", is_truthy(parameters).then(|| Self::parameters(parameters))),
            ("response", is_truthy(response).then(|| Self::response(response))),
        ])
    }

    pub(super) fn write(&self, out: &mut TokenBuilder, role: Role) {
        match self {
            Self::Bare(word) => {
                out.text(word, role);
            }
            Self::Quoted(string) => {
                out.tag(QUOTE, role).text(string, role).tag(QUOTE, role);
            }
            Self::List(items) => {
                out.text("[", role);
                for (index, item) in items.iter().enumerate() {
                    if index > 0 {
                        out.text(",", role);
                    }
                    item.write(out, role);
                }
                out.text("]", role);
            }
            Self::Object(fields) => {
                out.text("{", role);
                for (index, (key, value)) in fields.iter().enumerate() {
                    if index > 0 {
                        out.text(",", role);
                    }
                    key.write(out, role);
                    out.text(":", role);
                    value.write(out, role);
                }
                out.text("}", role);
            }
        }
    }

    fn json(value: &Value, key_style: KeyStyle) -> Self {
        match value {
            Value::String(string) => Self::Quoted(string.clone()),
            Value::Array(items) => {
                Self::List(items.iter().map(|item| Self::json(item, key_style)).collect())
            }
            Value::Object(fields) => Self::json_object(fields, key_style),
            scalar => Self::Bare(python_json(scalar)),
        }
    }

    fn json_object(fields: &Map<String, Value>, key_style: KeyStyle) -> Self {
        let mut pairs = Vec::new();
        for (name, value) in sorted_fields(Some(fields)) {
            let key = match key_style {
                KeyStyle::Bare => Self::Bare(name.clone()),
                KeyStyle::Quoted => Self::Quoted(name.clone()),
            };
            pairs.push((key, Self::json(value, key_style)));
        }
        Self::Object(pairs)
    }

    /// Data inside a schema. The official template omits it if it is missing or empty.
    fn optional_data(value: &Value) -> Option<Self> {
        is_truthy(value).then(|| Self::json(value, KeyStyle::Quoted))
    }

    /// An object with bare keys, in the given order. Fields that are `None` are left out.
    fn object<'a>(fields: impl IntoIterator<Item = (&'a str, Option<Self>)>) -> Self {
        let mut pairs = Vec::new();
        for (key, value) in fields {
            if let Some(value) = value {
                pairs.push((Self::Bare(key.to_owned()), value));
            }
        }
        Self::Object(pairs)
    }

    fn parameters(schema: &Value) -> Self {
        let properties = &schema["properties"];
        Self::object([
            ("properties", is_truthy(properties).then(|| Self::properties(properties, &[]))),
            ("required", Self::optional_data(&schema["required"])),
            ("type", is_truthy(&schema["type"]).then(|| Self::type_name(schema))),
        ])
    }

    fn response(schema: &Value) -> Self {
        Self::object([
            ("description", Self::optional_data(&schema["description"])),
            ("type", has_type(schema, "object").then(|| Self::type_name(schema))),
        ])
    }

    /// `properties` maps names to schemas. The names in `skipped` are left out.
    fn properties(properties: &Value, skipped: &[&str]) -> Self {
        let mut pairs = Vec::new();
        for (name, schema) in sorted_fields(properties.as_object()) {
            if !skipped.contains(&name.as_str()) {
                pairs.push((Self::Bare(name.clone()), Self::property(schema)));
            }
        }
        Self::Object(pairs)
    }

    fn property(schema: &Value) -> Self {
        let is_string = has_type(schema, "string");
        let is_object = has_type(schema, "object");
        let items = &schema["items"];
        let has_items = has_type(schema, "array") && items.is_object() && is_truthy(items);
        Self::object([
            ("description", Self::optional_data(&schema["description"])),
            ("enum", Self::optional_data(&schema["enum"]).filter(|_| is_string)),
            ("items", has_items.then(|| Self::array_items(items))),
            ("nullable", is_truthy(&schema["nullable"]).then(|| Self::Bare("true".into()))),
            ("properties", is_object.then(|| Self::nested_properties(schema))),
            ("required", Self::optional_data(&schema["required"]).filter(|_| is_object)),
            ("type", Some(Self::type_name(schema))),
        ])
    }

    /// The properties of a parameter that is itself an object.
    fn nested_properties(schema: &Value) -> Self {
        if schema["properties"].is_object() {
            Self::properties(&schema["properties"], &[])
        } else {
            Self::properties(schema, &SCHEMA_KEYWORDS)
        }
    }

    /// The schema of an array's items, of which the template keeps every key that is not null.
    fn array_items(schema: &Value) -> Self {
        let uppercase = |name: &Value| Self::Quoted(text_or_json(name).to_uppercase());
        let mut pairs = Vec::new();
        for (key, value) in sorted_fields(schema.as_object()) {
            let value = match (key.as_str(), value) {
                (_, Value::Null) => continue,
                ("properties", _) => Self::properties(value, &[]),
                ("type", Value::Array(names)) => Self::List(names.iter().map(uppercase).collect()),
                ("type", name) => uppercase(name),
                _ => Self::json(value, KeyStyle::Quoted),
            };
            pairs.push((Self::Bare(key.clone()), value));
        }
        Self::Object(pairs)
    }

    fn type_name(schema: &Value) -> Self {
        let name = match &schema["type"] {
            Value::Null => String::new(),
            // The template prints a list of types as Python does, with single quotes.
            name => text_or_json(name).replace('"', "'"),
        };
        Self::Quoted(name.to_uppercase())
    }
}

fn has_type(schema: &Value, name: &str) -> bool {
    schema["type"].as_str().is_some_and(|found| found.eq_ignore_ascii_case(name))
}

/// An object's fields in the order of Jinja's `dictsort`, which ignores case.
fn sorted_fields(fields: Option<&Map<String, Value>>) -> Vec<(&String, &Value)> {
    let mut fields: Vec<_> = fields.into_iter().flatten().collect();
    fields.sort_by_cached_key(|(key, _)| key.to_lowercase());
    fields
}
