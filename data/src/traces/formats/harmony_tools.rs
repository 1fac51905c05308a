//! Harmony declares tools as TypeScript. This recovers JSON schemas from that: names,
//! descriptions, and each parameter's type where it is a simple one. Rendering lost the rest.

use serde_json::{Map, Value, json};

use super::tools::python_tool;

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
        } else if let Some((name, rest)) =
            line.strip_prefix("type ").and_then(|l| l.split_once(" = "))
        {
            let is_inside = |line: &&str| !line.ends_with(") => any;");
            let body: Vec<&str> = if is_inside(&rest) {
                lines.by_ref().take_while(is_inside).collect()
            } else {
                Vec::new()
            };
            let name = format!("{namespace}.{name}");
            let function = json!({
                "name": tool_name(&name),
                "description": description,
                "parameters": parameters(&body),
            });
            tools.push(json!({"type": "function", "function": function}));
        }
    }
    tools
}

fn parameters(lines: &[&str]) -> Value {
    let (mut properties, mut required, mut comments) = (Map::new(), Vec::new(), Vec::new());
    for line in lines {
        if let Some(comment) = line.strip_prefix("//") {
            comments.push(comment.trim());
            continue;
        }
        let description = std::mem::take(&mut comments).join("\n");
        // The fields of nested objects are indented, and so are passed over here.
        let Some((name, rest)) = line.split_once(':') else { continue };
        let bare = name.trim_end_matches('?');
        if bare.is_empty() || !bare.chars().all(|c| c.is_alphanumeric() || matches!(c, '_' | '-')) {
            continue;
        }
        let (kind, default) = rest.split_once("// default: ").unzip();
        let mut schema = type_schema(kind.unwrap_or(rest).trim().trim_end_matches(','));
        if !description.is_empty() {
            schema["description"] = description.into();
        }
        if let Some(default) = default {
            schema["default"] = serde_json::from_str(default).unwrap_or_else(|_| default.into());
        }
        if bare == name {
            required.push(bare);
        }
        properties.insert(bare.to_owned(), schema);
    }
    json!({"type": "object", "properties": properties, "required": required})
}

fn type_schema(kind: &str) -> Value {
    let is_simple =
        |kind: &&str| matches!(*kind, "string" | "number" | "boolean" | "object" | "null");
    let choices: Vec<&str> = kind.split(" | ").collect();
    let literals: Option<Vec<&str>> =
        choices.iter().map(|choice| choice.strip_prefix('"')?.strip_suffix('"')).collect();
    match (kind.strip_suffix("[]"), literals) {
        (_, Some(literals)) => json!({"type": "string", "enum": literals}),
        (Some(item), _) if is_simple(&item) => json!({"type": "array", "items": {"type": item}}),
        (Some(_), _) => json!({"type": "array"}),
        _ if is_simple(&kind) => json!({"type": kind}),
        _ if choices.iter().all(is_simple) => json!({"type": choices}),
        _ => json!({}),
    }
}

pub(super) fn tool_name(qualified: &str) -> &str {
    qualified.strip_prefix("functions.").unwrap_or(qualified)
}
