//! Recovers JSON schemas from Harmony's tool declarations, which are written in TypeScript:
//!
//! ```text
//! namespace functions {
//! // Searches the web.
//! type search = (_: {
//! query: string,
//! limit?: number, // default: 10
//! }) => any;
//! }
//! ```
//!
//! Names, descriptions, defaults and simple parameter types can be recovered. The rest of a schema
//! was lost when the declaration was rendered.

use serde_json::{Map, Value, json};

use super::tools::python_tool;

/// Reads the text under the `# Tools` heading of a system or developer message.
pub(super) fn read_tools_section(section: &str) -> Vec<Value> {
    let mut tools = Vec::new();
    let mut namespace = "";
    let mut comments = Vec::new();
    let mut lines = section.lines();
    while let Some(line) = lines.next() {
        if let Some(comment) = line.strip_prefix("//") {
            comments.push(comment.trim());
            continue;
        }
        let description = std::mem::take(&mut comments).join("\n");

        if line == "## python" {
            tools.push(python_tool());
        } else if let Some(name) = line.strip_prefix("namespace ") {
            namespace = name.trim_end_matches([' ', '{']);
        } else if let Some(declaration) = line.strip_prefix("type ")
            && let Some((name, signature)) = declaration.split_once(" = ")
        {
            let parameter_lines: Vec<&str> = if ends_declaration(signature) {
                Vec::new()
            } else {
                lines.by_ref().take_while(|line| !ends_declaration(line)).collect()
            };
            let qualified_name = format!("{namespace}.{name}");
            let function = json!({
                "name": tool_name(&qualified_name),
                "description": description,
                "parameters": parameters_schema(&parameter_lines),
            });
            tools.push(json!({"type": "function", "function": function}));
        }
    }
    tools
}

fn ends_declaration(line: &str) -> bool {
    line.ends_with(") => any;")
}

/// Reads lines of the form `name?: type, // default: value`, each with its description above it.
fn parameters_schema(lines: &[&str]) -> Value {
    let mut properties = Map::new();
    let mut required = Vec::new();
    let mut comments = Vec::new();
    for line in lines {
        if let Some(comment) = line.strip_prefix("//") {
            comments.push(comment.trim());
            continue;
        }
        let description = std::mem::take(&mut comments).join("\n");

        let Some((label, annotation)) = line.split_once(':') else { continue };
        let name = label.trim_end_matches('?');
        // The fields of nested objects are indented, so they fail this test and are skipped.
        if !is_parameter_name(name) {
            continue;
        }

        if !label.ends_with('?') {
            required.push(name);
        }
        properties.insert(name.to_owned(), parameter_schema(annotation, description));
    }
    json!({"type": "object", "properties": properties, "required": required})
}

fn is_parameter_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || matches!(c, '_' | '-'))
}

/// `annotation` is the part of a parameter's line after the colon.
fn parameter_schema(annotation: &str, description: String) -> Value {
    let (type_text, default) = match annotation.split_once("// default: ") {
        Some((type_text, default)) => (type_text, Some(default)),
        None => (annotation, None),
    };

    let mut schema = type_schema(type_text.trim().trim_end_matches(','));
    if !description.is_empty() {
        schema["description"] = description.into();
    }
    if let Some(default) = default {
        schema["default"] = serde_json::from_str(default).unwrap_or_else(|_| default.into());
    }
    schema
}

/// The JSON schema of a TypeScript type. A type that is not understood gets the empty schema.
fn type_schema(type_text: &str) -> Value {
    let choices: Vec<&str> = type_text.split(" | ").collect();
    let string_literals: Option<Vec<&str>> =
        choices.iter().map(|choice| choice.strip_prefix('"')?.strip_suffix('"')).collect();

    if let Some(literals) = string_literals {
        json!({"type": "string", "enum": literals})
    } else if let Some(item_type) = type_text.strip_suffix("[]") {
        if is_simple_type(item_type) {
            json!({"type": "array", "items": {"type": item_type}})
        } else {
            json!({"type": "array"})
        }
    } else if is_simple_type(type_text) {
        json!({"type": type_text})
    } else if choices.iter().all(|choice| is_simple_type(choice)) {
        json!({"type": choices})
    } else {
        json!({})
    }
}

/// Whether TypeScript and JSON Schema have the same name for the type.
fn is_simple_type(type_text: &str) -> bool {
    matches!(type_text, "string" | "number" | "boolean" | "object" | "null")
}

/// A tool's name without the `functions.` namespace, in which Harmony declares a user's tools.
pub(super) fn tool_name(qualified_name: &str) -> &str {
    qualified_name.strip_prefix("functions.").unwrap_or(qualified_name)
}
