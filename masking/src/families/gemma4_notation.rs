//! Gemma 4's notation for data: JSON with sorted, bare keys, and with a control token for the
//! quote, so that nothing in a string is escaped.

use arc_data::files::parse_json;
use arc_data::traces::python_json;
use serde_json::{Map, Value};

use crate::jinja::{is_truthy, text_or_json};
use crate::parse::{Piece, spell};
use crate::tokens::Role;
use crate::vocabulary::Builder;

pub(super) const QUOTE: &str = "<|\"|>";

/// In an object's schema that has no `properties`, the template takes any other key for one.
const SCHEMA_KEYS: [&str; 5] = ["description", "type", "properties", "required", "nullable"];

pub(super) enum Notation {
    Bare(String),
    Quoted(String),
    List(Vec<Notation>),
    Object(Vec<(Notation, Notation)>),
}

impl Notation {
    pub(super) fn arguments(arguments: &Map<String, Value>) -> Self {
        Self::fields(arguments, Self::Bare)
    }

    /// What the template keeps of a function's schema, in its order.
    pub(super) fn declaration(function: &Value) -> Self {
        let (parameters, response) = (&function["parameters"], &function["response"]);
        let description = function["description"].as_str().unwrap_or_default();
        let of_parameters = || {
            let properties = &parameters["properties"];
            Self::object([
                ("properties", is_truthy(properties).then(|| Self::properties(properties, &[]))),
                ("required", Self::if_given(&parameters["required"])),
                ("type", is_truthy(&parameters["type"]).then(|| Self::type_name(parameters))),
            ])
        };
        let of_response = || {
            Self::object([
                ("description", Self::if_given(&response["description"])),
                ("type", has_type(response, "object").then(|| Self::type_name(response))),
            ])
        };
        Self::object([
            ("description", Some(Self::Quoted(description.to_owned()))),
            ("parameters", is_truthy(parameters).then(of_parameters)),
            ("response", is_truthy(response).then(of_response)),
        ])
    }

    pub(super) fn write(&self, text: &mut Builder, role: Role) {
        let comma = |index| if index > 0 { "," } else { "" };
        match self {
            Self::Bare(word) => text.text(word, role),
            Self::Quoted(string) => text.tag(QUOTE, role).text(string, role).tag(QUOTE, role),
            Self::List(items) => {
                text.text("[", role);
                for (index, item) in items.iter().enumerate() {
                    item.write(text.text(comma(index), role), role);
                }
                text.text("]", role)
            }
            Self::Object(fields) => {
                text.text("{", role);
                for (index, (key, value)) in fields.iter().enumerate() {
                    key.write(text.text(comma(index), role), role);
                    value.write(text.text(":", role), role);
                }
                text.text("}", role)
            }
        };
    }

    /// `key` spells the keys, which are quoted in the data of a schema and bare in a call.
    fn data(value: &Value, key: fn(String) -> Self) -> Self {
        match value {
            Value::String(string) => Self::Quoted(string.clone()),
            Value::Array(items) => {
                Self::List(items.iter().map(|item| Self::data(item, key)).collect())
            }
            Value::Object(fields) => Self::fields(fields, key),
            scalar => Self::Bare(python_json(scalar)),
        }
    }

    fn fields(fields: &Map<String, Value>, key: fn(String) -> Self) -> Self {
        Self::Object(
            sorted(Some(fields))
                .map(|(name, value)| (key(name.clone()), Self::data(value, key)))
                .collect(),
        )
    }

    fn if_given(value: &Value) -> Option<Self> {
        is_truthy(value).then(|| Self::data(value, Self::Quoted))
    }

    fn object<'a>(fields: impl IntoIterator<Item = (&'a str, Option<Self>)>) -> Self {
        let given =
            fields.into_iter().filter_map(|(key, value)| Some((Self::Bare(key.into()), value?)));
        Self::Object(given.collect())
    }

    fn properties(properties: &Value, but: &[&str]) -> Self {
        let kept = sorted(properties.as_object()).filter(|(name, _)| !but.contains(&name.as_str()));
        Self::object(kept.map(|(name, schema)| (name.as_str(), Some(Self::property(schema)))))
    }

    fn property(schema: &Value) -> Self {
        let (items, is_object) = (&schema["items"], has_type(schema, "object"));
        let has_items = has_type(schema, "array") && items.is_object() && is_truthy(items);
        let properties = || match &schema["properties"] {
            properties @ Value::Object(_) => Self::properties(properties, &[]),
            _ => Self::properties(schema, &SCHEMA_KEYS),
        };
        Self::object([
            ("description", Self::if_given(&schema["description"])),
            ("enum", Self::if_given(&schema["enum"]).filter(|_| has_type(schema, "string"))),
            ("items", has_items.then(|| Self::items(items))),
            ("nullable", is_truthy(&schema["nullable"]).then(|| Self::Bare("true".into()))),
            ("properties", is_object.then(properties)),
            ("required", Self::if_given(&schema["required"]).filter(|_| is_object)),
            ("type", Some(Self::type_name(schema))),
        ])
    }

    fn items(schema: &Value) -> Self {
        let capitals = |kind: &Value| Self::Quoted(text_or_json(kind).to_uppercase());
        Self::object(sorted(schema.as_object()).map(|(key, value)| {
            let value = match (key.as_str(), value) {
                (_, Value::Null) => None,
                ("properties", _) => Some(Self::properties(value, &[])),
                ("type", Value::Array(kinds)) => {
                    Some(Self::List(kinds.iter().map(capitals).collect()))
                }
                ("type", kind) => Some(capitals(kind)),
                _ => Some(Self::data(value, Self::Quoted)),
            };
            (key.as_str(), value)
        }))
    }

    fn type_name(schema: &Value) -> Self {
        let name = match &schema["type"] {
            Value::Null => String::new(),
            // The template prints a list of types as Python does.
            kind => text_or_json(kind).replace('"', "'"),
        };
        Self::Quoted(name.to_uppercase())
    }
}

fn has_type(schema: &Value, kind: &str) -> bool {
    schema["type"].as_str().is_some_and(|found| found.eq_ignore_ascii_case(kind))
}

/// As by Jinja's `dictsort`, which ignores case.
fn sorted(fields: Option<&Map<String, Value>>) -> impl Iterator<Item = (&String, &Value)> {
    let mut fields: Vec<_> = fields.into_iter().flatten().collect();
    fields.sort_by_cached_key(|(key, _)| key.to_lowercase());
    fields.into_iter()
}

/// Reads the object that starts in the text `start` and goes on in `rest`. It is spelled as JSON,
/// whose parser then checks it and enforces the limits.
pub(super) fn read_arguments(start: &str, rest: &[Piece]) -> Result<Map<String, Value>, String> {
    let mut parts: Vec<String> = rest.split(|piece| piece.is(QUOTE)).map(spell).collect();
    if parts.len().is_multiple_of(2) {
        return Err("a string has no closing quote".to_owned());
    }
    parts[0].insert_str(0, start);
    let respell = |(index, part): (usize, &String)| match index % 2 {
        0 => with_quoted_keys(part),
        _ => python_json(part),
    };
    let json: String = parts.iter().enumerate().map(respell).collect();
    match parse_json(json.as_bytes()) {
        Ok(Value::Object(arguments)) => Ok(arguments),
        _ => Err("the arguments are not written as {KEY:VALUE,KEY:VALUE}".to_owned()),
    }
}

fn with_quoted_keys(text: &str) -> String {
    const PUNCTUATION: [char; 6] = ['{', '}', '[', ']', ',', ':'];
    let respell = |part: &str| {
        let (word, mark) = part.split_at(part.trim_end_matches(PUNCTUATION).len());
        match word.trim() {
            // The models also quote a key as JSON does.
            key if mark == ":" && serde_json::from_str::<String>(key).is_ok() => part.to_owned(),
            key if mark == ":" && !key.is_empty() => format!("{}:", python_json(&key)),
            // Earlier revisions of the template write null so.
            "None" => format!("null{mark}"),
            _ => part.to_owned(),
        }
    };
    text.split_inclusive(PUNCTUATION).map(respell).collect()
}
