//! Turns the JSON schemas of functions into the TypeScript declarations that Harmony shows the
//! model.

use serde_json::Value;

/// The namespace that declares all `functions`.
pub(super) fn namespace(functions: &[&Value]) -> String {
    let declarations: String = functions.iter().copied().map(declaration).collect();
    format!("namespace functions {{\n\n{declarations}}} // namespace functions")
}

fn declaration(function: &Value) -> String {
    let comment = description_comment(function);
    let name = function["name"].as_str().unwrap_or_default();
    let parameters = &function["parameters"];
    let Some(properties) = parameters["properties"].as_object() else {
        return format!("{comment}type {name} = () => any;\n\n");
    };

    let required = parameters["required"].as_array();
    let mut fields = String::new();
    for (key, schema) in properties {
        let is_required = required.is_some_and(|names| names.iter().any(|name| name == key));
        fields += &field(key, schema, is_required);
    }
    format!("{comment}type {name} = (_: {{\n{fields}}}) => any;\n\n")
}

fn field(name: &str, schema: &Value, is_required: bool) -> String {
    let comment = description_comment(schema);
    let optional_mark = if is_required { "" } else { "?" };
    let field_type = type_name(schema);
    let default_comment = match schema.get("default") {
        None => String::new(),
        Some(Value::String(text)) => format!(" // default: {text}"),
        Some(value) => format!(" // default: {value}"),
    };
    format!("{comment}{name}{optional_mark}: {field_type},{default_comment}\n")
}

fn description_comment(schema: &Value) -> String {
    let description = schema["description"].as_str().unwrap_or_default();
    description.lines().map(|line| format!("// {line}\n")).collect()
}

/// An object or a union is declared as `any`.
fn type_name(schema: &Value) -> String {
    match schema["type"].as_str().unwrap_or_default() {
        "string" => match schema["enum"].as_array() {
            Some(choices) => choices.iter().map(Value::to_string).collect::<Vec<_>>().join(" | "),
            None => "string".to_owned(),
        },
        "array" => format!("{}[]", type_name(&schema["items"])),
        "integer" | "number" => "number".to_owned(),
        "boolean" => "boolean".to_owned(),
        _ => "any".to_owned(),
    }
}
