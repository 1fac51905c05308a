//! Writes JSON tool schemas as the TypeScript declarations that gpt-oss is trained on. The odd line
//! breaks and indents copy those of its official template.

use arc_data::traces::python_json;
use serde_json::Value;

use crate::jinja::{is_truthy, text_or_json};

/// An array whose item type has more characters than this is declared as `any[]`.
const MAX_ITEM_TYPE_LENGTH: usize = 50;

/// The `# Tools` section of the developer message.
pub(super) fn declare_tools(tools: &[Value]) -> String {
    let functions: String = tools.iter().map(|tool| declare_function(&tool["function"])).collect();
    format!(
        "# Tools\n\n## functions\n\nnamespace functions {{\n\n{functions}}} // namespace functions"
    )
}

fn declare_function(function: &Value) -> String {
    let name = function["name"].as_str().unwrap_or_default();
    let description = function["description"].as_str().unwrap_or_default();

    let fields: String =
        properties(&function["parameters"]).iter().map(declare_parameter).collect();
    let parameters = if fields.is_empty() { String::new() } else { format!("_: {{\n{fields}}}") };
    format!("// {description}\ntype {name} = ({parameters}) => any;\n\n")
}

fn declare_parameter(parameter: &Property) -> String {
    let Property { label, schema } = parameter;
    let comment = description(schema).map_or(String::new(), |text| format!("// {text}\n"));
    format!("{comment}{label}: {}{},\n", typescript_type(schema), default_comment(schema))
}

/// The comment that gives a parameter's default value. Empty if there is no default.
fn default_comment(schema: &Value) -> String {
    let Some(default) = schema.get("default") else {
        return String::new();
    };
    if is_truthy(&schema["enum"]) {
        format!(", // default: {}", text_or_json(default))
    } else if is_truthy(&schema["oneOf"]) {
        format!("// default: {}", text_or_json(default))
    } else {
        format!(", // default: {}", python_json(default))
    }
}

fn typescript_type(schema: &Value) -> String {
    let type_name = schema["type"].as_str();
    let or_null = if is_truthy(&schema["nullable"]) { " | null" } else { "" };

    if type_name == Some("array") {
        return format!("{}[]{or_null}", item_type(&schema["items"]));
    }
    if let Some(type_names) = non_empty_list(&schema["type"]) {
        return join_values(type_names, " | ");
    }
    if let Some(variants) = non_empty_list(&schema["oneOf"]) {
        let variants: Vec<String> = variants.iter().map(variant_type).collect();
        return variants.join(" | \n");
    }

    match type_name {
        Some("string") => match non_empty_list(&schema["enum"]) {
            Some(choices) => format!("\"{}\"", join_values(choices, "\" | \"")),
            None => format!("string{or_null}"),
        },
        Some("number" | "integer") => "number".to_owned(),
        Some("boolean") => "boolean".to_owned(),
        Some("object") => object_type(schema),
        _ => "any".to_owned(),
    }
}

fn object_type(schema: &Value) -> String {
    let indent = " ".repeat(16);
    let mut fields = Vec::new();
    for Property { label, schema } in properties(schema) {
        fields.push(format!("{label}: \n{indent}{}", typescript_type(schema)));
    }
    if fields.is_empty() { "object".to_owned() } else { format!("{{\n{}}}", fields.join(", ")) }
}

/// The type of an array's items.
fn item_type(schema: &Value) -> String {
    match schema["type"].as_str() {
        Some(name @ ("string" | "number" | "boolean")) => name.to_owned(),
        Some("integer") => "number".to_owned(),
        _ => {
            let full_type = typescript_type(schema);
            let is_too_long = full_type.chars().count() > MAX_ITEM_TYPE_LENGTH;
            if is_too_long || full_type == "object | object" { "any".to_owned() } else { full_type }
        }
    }
}

/// One alternative of a `oneOf`, with its description and default as comments.
fn variant_type(schema: &Value) -> String {
    let mut text = typescript_type(schema);
    if let Some(description) = description(schema) {
        text += &format!("// {description}");
    }
    if let Some(default) = schema.get("default") {
        let indent = " ".repeat(20);
        text += &format!("{indent}// default: {}", python_json(default));
    }
    text
}

fn description(schema: &Value) -> Option<&str> {
    schema["description"].as_str().filter(|text| !text.is_empty())
}

fn non_empty_list(value: &Value) -> Option<&[Value]> {
    value.as_array().map(Vec::as_slice).filter(|items| !items.is_empty())
}

fn join_values(values: &[Value], separator: &str) -> String {
    let texts: Vec<String> = values.iter().map(text_or_json).collect();
    texts.join(separator)
}

struct Property<'a> {
    /// The property's name, followed by `?` if the property is optional.
    label: String,
    schema: &'a Value,
}

fn properties(object_schema: &Value) -> Vec<Property<'_>> {
    let required = non_empty_list(&object_schema["required"]).unwrap_or_default();
    let mut properties = Vec::new();
    for (name, schema) in object_schema["properties"].as_object().into_iter().flatten() {
        let is_required = required.iter().any(|key| key == name);
        let label = if is_required { name.clone() } else { format!("{name}?") };
        properties.push(Property { label, schema });
    }
    properties
}
