//! Tool schemas, brought into OpenAI's nested shape. One that has it already is left as it is,
//! since its key order reaches the tokens.

use serde_json::{Map, Value, json};

use super::fields::{field, text_field};
use super::python_literal::{parse_leniently, unpacked};
use crate::traces::trace::Rejection;

/// Keys that are options of a provider's server, and are not shown to the model.
const FOR_THE_SERVER: [&str; 3] = ["type", "cache_control", "defer_loading"];

const TOOL_KEYS: [&str; 6] =
    ["tools", "functions", "tool_defs", "oai_tools", "available_tools", "tool_schemas"];
/// Columns in which verifiers, verl and TRL keep a record's extras.
const EXTRAS: [&str; 4] = ["info", "extra_info", "metadata", "chat_template_kwargs"];

/// The first schemas that any of `holders` has, or has among its extras.
pub(super) fn find_tools(holders: &[&Value]) -> Result<Vec<Value>, Rejection> {
    for tools in
        holders.iter().flat_map(|holder| TOOL_KEYS.map(|key| field(holder, &[key]))).flatten()
    {
        match read_tools(tools)? {
            tools if tools.is_empty() => {}
            tools => return Ok(tools),
        }
    }
    // An extra of such a name may be anything, so one that holds no schemas is no fault.
    let in_extra = |extra: &Value| read_tools(field(&unpacked(extra), &TOOL_KEYS)?).ok();
    let mut extras = holders.iter().flat_map(|holder| EXTRAS.map(|key| &holder[key]));
    Ok(extras.find_map(in_extra).unwrap_or_default())
}

/// The type that a tool's schema gives one of its parameters.
pub(super) fn parameter_type<'a>(tools: &'a [Value], tool: &str, key: &str) -> Option<&'a Value> {
    let tool = tools.iter().find(|schema| schema["function"]["name"] == tool)?;
    tool["function"]["parameters"]["properties"][key].get("type")
}

fn read_tools(tools: &Value) -> Result<Vec<Value>, Rejection> {
    match &*unpacked(tools) {
        Value::Array(tools) => tools.iter().map(|tool| schema(&unpacked(tool))).collect(),
        tool @ Value::Object(_) => Ok(vec![schema(tool)?]),
        Value::String(text) if matches!(text.trim(), "" | "null") => Ok(Vec::new()),
        _ => Err(Rejection::broken("`tools` is not a list of tools")),
    }
}

fn schema(tool: &Value) -> Result<Value, Rejection> {
    if tool["function"].is_object() {
        let mut tool = tool.clone();
        if let Some(parameters) = tool["function"].get_mut("parameters") {
            *parameters = unpacked(parameters).into_owned();
        }
        return Ok(tool);
    }
    let name = text_field(tool, &["name", "type"]);
    let (Some(name), Some(fields)) = (name, tool.as_object()) else {
        return Err(Rejection::broken("a tool has no name"));
    };
    if name == "code_interpreter" {
        return Ok(python_tool());
    }
    let mut function = Map::from_iter([("name".to_owned(), name.into())]);
    function.extend(fields.get("description").map(|text| ("description".to_owned(), text.clone())));
    for (key, value) in fields {
        if matches!(key.as_str(), "parameters" | "input_schema") {
            function.insert("parameters".to_owned(), unpacked(value).into_owned());
        } else if !FOR_THE_SERVER.contains(&key.as_str()) {
            function.insert(key.clone(), value.clone());
        }
    }
    function.retain(|_, value| !value.is_null());
    Ok(json!({"type": "function", "function": function}))
}

/// What stands for a provider's built-in interpreter, which has no schema.
pub(super) fn python_tool() -> Value {
    let parameters =
        json!({"type": "object", "properties": {"code": {"type": "string"}}, "required": ["code"]});
    let function =
        json!({"name": "python", "description": "Runs Python code.", "parameters": parameters});
    json!({"type": "function", "function": function})
}

/// Takes the schemas between `<tools>` tags out of a system prompt, with the instructions on how
/// to write a call. The student's chat format brings its own of both.
pub(super) fn extract_from_prompt(prompt: &str) -> Option<(String, Vec<Value>)> {
    // The prose before the schemas usually mentions the tags too.
    let (before, rest) = prompt.rsplit_once("<tools>")?;
    let (block, after) = rest.split_once("</tools>")?;
    let parse = |text: &str| parse_leniently(text.trim()).ok().map(|(value, _)| value);
    let each_line = || block.trim().lines().map(parse).collect::<Option<Value>>();
    let tools = read_tools(&parse(block).or_else(each_line)?).ok().filter(|t| !t.is_empty())?;
    let before = before.split_once("# Tools\n").map_or(before, |(own, _)| own);
    let after = after.rsplit_once("</tool_call>").map_or(after, |(_, own)| own);
    Some((format!("{}\n\n{}", before.trim(), after.trim()).trim().to_owned(), tools))
}
