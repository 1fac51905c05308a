//! Tool schemas as the TypeScript that gpt-oss's template declares. The odd line breaks and
//! indents are that template's.

use arc_data::traces::python_json;
use serde_json::Value;

use crate::jinja::{is_truthy, text_or_json};

/// An array of items whose type is longer than this is declared as `any[]`.
const LONGEST_ITEM_TYPE: usize = 50;

pub(super) fn declare_tools(tools: &[Value]) -> String {
    let functions: String = tools.iter().map(|tool| declare(&tool["function"])).collect();
    format!(
        "# Tools\n\n## functions\n\nnamespace functions {{\n\n{functions}}} // namespace functions"
    )
}

fn declare(function: &Value) -> String {
    let field = |(name, schema): (String, &Value)| {
        let comment = description(schema).map_or(String::new(), |text| format!("// {text}\n"));
        let default = schema.get("default").map_or(String::new(), |default| match () {
            _ if is_truthy(&schema["enum"]) => format!(", // default: {}", text_or_json(default)),
            _ if is_truthy(&schema["oneOf"]) => format!("// default: {}", text_or_json(default)),
            _ => format!(", // default: {}", python_json(default)),
        });
        format!("{comment}{name}: {}{default},\n", type_of(schema))
    };
    let fields: String = properties(&function["parameters"]).map(field).collect();
    let parameters = if fields.is_empty() { fields } else { format!("_: {{\n{fields}}}") };
    let [name, description] =
        ["name", "description"].map(|key| function[key].as_str().unwrap_or_default());
    format!("// {description}\ntype {name} = ({parameters}) => any;\n\n")
}

fn type_of(schema: &Value) -> String {
    let or_null = if is_truthy(&schema["nullable"]) { " | null" } else { "" };
    let list = |key: &str| schema[key].as_array().filter(|items| !items.is_empty());
    let joined =
        |items: &[Value], gap| items.iter().map(text_or_json).collect::<Vec<_>>().join(gap);
    match (schema["type"].as_str(), list("type"), list("oneOf")) {
        (Some("array"), ..) => format!("{}[]{or_null}", item_type(&schema["items"])),
        (_, Some(kinds), _) => joined(kinds, " | "),
        (.., Some(variants)) => variants.iter().map(variant).collect::<Vec<_>>().join(" | \n"),
        (Some("string"), ..) => match list("enum") {
            Some(choices) => format!("\"{}\"", joined(choices, "\" | \"")),
            None => format!("string{or_null}"),
        },
        (Some("number" | "integer"), ..) => "number".to_owned(),
        (Some("boolean"), ..) => "boolean".to_owned(),
        (Some("object"), ..) => {
            let field = |(name, schema)| format!("{name}: \n{:16}{}", "", type_of(schema));
            let fields: Vec<String> = properties(schema).map(field).collect();
            if fields.is_empty() {
                "object".to_owned()
            } else {
                format!("{{\n{}}}", fields.join(", "))
            }
        }
        _ => "any".to_owned(),
    }
}

fn item_type(items: &Value) -> String {
    match items["type"].as_str() {
        Some(plain @ ("string" | "number" | "boolean")) => plain.to_owned(),
        Some("integer") => "number".to_owned(),
        _ => Some(type_of(items))
            .filter(|kind| kind != "object | object" && kind.chars().count() <= LONGEST_ITEM_TYPE)
            .unwrap_or_else(|| "any".to_owned()),
    }
}

fn variant(schema: &Value) -> String {
    let mut text = type_of(schema);
    text.extend(description(schema).map(|description| format!("// {description}")));
    text.extend(
        schema.get("default").map(|value| format!("{:20}// default: {}", "", python_json(value))),
    );
    text
}

fn description(schema: &Value) -> Option<&str> {
    schema["description"].as_str().filter(|text| !text.is_empty())
}

/// Each property's name, with `?` if it is optional, and its schema.
fn properties(object: &Value) -> impl Iterator<Item = (String, &Value)> {
    object["properties"].as_object().into_iter().flatten().map(|(name, schema)| {
        let mut required = object["required"].as_array().into_iter().flatten();
        let mark = if required.any(|key| key == name) { "" } else { "?" };
        (format!("{name}{mark}"), schema)
    })
}
