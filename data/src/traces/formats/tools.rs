//! Finds a record's tool schemas and brings them into OpenAI's nested shape,
//! `{"type": "function", "function": {...}}`. A schema that already has this shape is not rebuilt,
//! because its key order affects the tokens of the prompt.

use serde_json::{Map, Value, json};

use super::fields::{field, text_field};
use super::python_literal::{parse_data, unpacked};
use crate::traces::trace::Rejection;

/// Keys of a schema that are options for the provider's server, and are not shown to the model.
const SERVER_OPTION_KEYS: [&str; 3] = ["type", "cache_control", "defer_loading"];

const TOOL_KEYS: [&str; 6] =
    ["tools", "functions", "tool_defs", "oai_tools", "available_tools", "tool_schemas"];

/// The columns in which verifiers, verl and TRL keep a record's extra data.
const EXTRA_COLUMNS: [&str; 4] = ["info", "extra_info", "metadata", "chat_template_kwargs"];

/// The first list of schemas in any of `holders`, or else in the extra data of any of `holders`.
pub(super) fn find_tools(holders: &[&Value]) -> Result<Vec<Value>, Rejection> {
    for holder in holders {
        for key in TOOL_KEYS {
            let Some(value) = field(holder, &[key]) else { continue };
            let tools = read_tools(value)?;
            if !tools.is_empty() {
                return Ok(tools);
            }
        }
    }

    // In extra data, a key such as `tools` may mean anything, so a value without schemas is no
    // error.
    for holder in holders {
        for column in EXTRA_COLUMNS {
            let extra_data = unpacked(&holder[column]);
            if let Some(value) = field(&extra_data, &TOOL_KEYS)
                && let Ok(tools) = read_tools(value)
            {
                return Ok(tools);
            }
        }
    }
    Ok(Vec::new())
}

pub(super) fn declares_tool(tools: &[Value], name: &str) -> bool {
    tools.iter().any(|tool| tool["function"]["name"] == name)
}

/// The schemas of a tool's parameters, by parameter name. Null if the tool is not declared.
pub(super) fn parameter_schemas<'a>(tools: &'a [Value], tool_name: &str) -> &'a Value {
    match tools.iter().find(|tool| tool["function"]["name"] == tool_name) {
        Some(tool) => &tool["function"]["parameters"]["properties"],
        None => &Value::Null,
    }
}

/// The type that a tool's schema gives one of its parameters.
pub(super) fn parameter_type<'a>(
    tools: &'a [Value],
    tool_name: &str,
    parameter: &str,
) -> Option<&'a Value> {
    parameter_schemas(tools, tool_name)[parameter].get("type")
}

/// Reads a list of schemas or a single schema, given as data or as text.
fn read_tools(tools: &Value) -> Result<Vec<Value>, Rejection> {
    match &*unpacked(tools) {
        Value::Array(tools) => tools.iter().map(|tool| nested_schema(&unpacked(tool))).collect(),
        tool @ Value::Object(_) => Ok(vec![nested_schema(tool)?]),
        Value::String(text) if matches!(text.trim(), "" | "null") => Ok(Vec::new()),
        _ => Err(Rejection::broken("`tools` is not a list of tools")),
    }
}

fn nested_schema(tool: &Value) -> Result<Value, Rejection> {
    if tool["function"].is_object() {
        let mut tool = tool.clone();
        if let Some(parameters) = tool["function"].get_mut("parameters") {
            *parameters = unpacked(parameters).into_owned();
        }
        return Ok(tool);
    }

    // A provider's built-in tool has a type in the place of a name.
    let Some(name) = text_field(tool, &["name", "type"]) else {
        return Err(Rejection::broken("a tool has no name"));
    };
    if name == "code_interpreter" {
        return Ok(python_tool());
    }

    // The name and the description come first, and the other keys keep the source's order.
    let mut function = Map::from_iter([("name".to_owned(), name.into())]);
    if let Some(description) = tool.get("description") {
        function.insert("description".to_owned(), description.clone());
    }
    for (key, value) in tool.as_object().into_iter().flatten() {
        if matches!(key.as_str(), "parameters" | "input_schema") {
            function.insert("parameters".to_owned(), unpacked(value).into_owned());
        } else if !SERVER_OPTION_KEYS.contains(&key.as_str()) {
            function.insert(key.clone(), value.clone());
        }
    }
    function.retain(|_, value| !value.is_null());
    Ok(json!({"type": "function", "function": function}))
}

/// The schema that stands in for a provider's built-in interpreter, which has no schema of its own.
pub(super) fn python_tool() -> Value {
    let parameters =
        json!({"type": "object", "properties": {"code": {"type": "string"}}, "required": ["code"]});
    let function =
        json!({"name": "python", "description": "Runs Python code.", "parameters": parameters});
    json!({"type": "function", "function": function})
}

/// Takes the schemas between `<tools>` tags out of a system prompt. Returns the rest of the prompt,
/// and the schemas.
///
/// The instructions on how to write a call are removed too, because the student's chat format
/// writes both the schemas and such instructions in its own way.
pub(super) fn extract_from_prompt(prompt: &str) -> Option<(String, Vec<Value>)> {
    // The prose before the schemas usually mentions the tags too, so the last opening tag counts.
    let (before, rest) = prompt.rsplit_once("<tools>")?;
    let (block, after) = rest.split_once("</tools>")?;

    // The block is one JSON value, or has one schema on each line.
    let schemas = match parse_data(block.trim()) {
        Some(schemas) => schemas,
        None => {
            block.trim().lines().map(|line| parse_data(line.trim())).collect::<Option<Value>>()?
        }
    };
    let tools = read_tools(&schemas).ok()?;
    if tools.is_empty() {
        return None;
    }

    // The instructions reach from the `# Tools` heading to the end of the last example call.
    let before = before.split_once("# Tools\n").map_or(before, |(kept, _)| kept);
    let after = after.rsplit_once("</tool_call>").map_or(after, |(_, kept)| kept);
    let remaining_text = format!("{}\n\n{}", before.trim(), after.trim());
    Some((remaining_text.trim().to_owned(), tools))
}
