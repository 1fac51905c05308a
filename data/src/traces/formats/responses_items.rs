//! Reads the items of OpenAI's Responses API that are not messages: thinking, tool calls and
//! results.

use serde_json::{Value, json};

use super::assembler::{Assembler, CallReference};
use super::blocks::{find_reasoning, plain_text};
use super::calls::{add_calls, build_call};
use super::endings::cut_off_sign;
use super::fields::{field, text_field};
use super::inline_tags::without_think_tags;
use super::training_flags::check_turn_flags;
use crate::traces::conversation::ToolResult;
use crate::traces::trace::{Format, Rejection};

/// Reads an element of a list of messages that has no role.
pub(super) fn read_item(assembler: &mut Assembler, item: &Value) -> Result<(), Rejection> {
    let Some(kind) = text_field(item, &["type"]) else {
        return Err(Rejection::broken("a message has no role"));
    };
    assembler.saw_format(Format::Responses);
    if matches!(kind, "reasoning" | "function_call" | "custom_tool_call") {
        check_turn_flags(assembler, item)?;
        assembler.mark_cut_off(cut_off_sign(item));
    }

    match kind {
        "reasoning" => {
            // Some servers put the whole of the thinking into `summary`.
            let text = find_reasoning(assembler, item, &["content", "summary"]).unwrap_or_default();
            assembler.add_reasoning(without_think_tags(&text))
        }
        "function_call" => add_calls(assembler, item),
        "custom_tool_call" => {
            // A custom tool takes free text, which becomes the call's only argument.
            let name = text_field(item, &["name"]).unwrap_or_default();
            let key = if name == "python" { "code" } else { "input" };
            let call = build_call(assembler, name, &json!({key: item["input"]}))?;
            assembler.add_call(call_id(item), call)
        }
        "function_call_output" | "custom_tool_call_output" => {
            add_output(assembler, item, &item["output"])
        }
        // The server ran the next two kinds of call itself, so one item holds the call and its
        // result.
        "mcp_call" => {
            add_calls(assembler, item)?;
            add_output(assembler, item, field(item, &["output", "error"]).unwrap_or(&Value::Null))
        }
        "code_interpreter_call" => read_interpreter_call(assembler, item),
        "mcp_list_tools" => Ok(()),
        other => Err(Rejection::unsupported(format!("an item of the unknown type `{other}`"))),
    }
}

/// Reads a run of the provider's built-in interpreter as a call to `python` and its result.
fn read_interpreter_call(assembler: &mut Assembler, item: &Value) -> Result<(), Rejection> {
    let Some(outputs) = item["outputs"].as_array() else {
        return Err(Rejection::unsupported("the interpreter's output was not recorded"));
    };
    let call = build_call(assembler, "python", &json!({"code": item["code"]}))?;
    assembler.add_call(call_id(item), call)?;

    let logs: Option<Vec<&str>> = outputs.iter().map(|output| output["logs"].as_str()).collect();
    let Some(logs) = logs else {
        return Err(Rejection::unsupported("the interpreter's output is not text"));
    };
    add_output(assembler, item, &logs.join("\n").into())
}

/// Adds `output` as the result of the call that `item` refers to.
fn add_output(assembler: &mut Assembler, item: &Value, output: &Value) -> Result<(), Rejection> {
    let content = plain_text(assembler, output)?;
    let is_error = item["status"] == "failed" || !item["error"].is_null();
    let reference = CallReference { id: call_id(item), name: None };
    assembler.add_result(reference, ToolResult { content, is_error });
    Ok(())
}

fn call_id(item: &Value) -> Option<&str> {
    text_field(item, &["call_id"])
}
