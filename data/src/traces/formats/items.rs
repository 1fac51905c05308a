//! The items of OpenAI's Responses API that are not messages.

use serde_json::{Value, json};

use super::assembler::{Address, Assembler};
use super::blocks::{plain_text, reasoning_of};
use super::calls::{add_calls, with_arguments};
use super::endings::sign_of_cut;
use super::fields::{field, text_field};
use super::inline::without_think_tags;
use super::marks::check_turn;
use crate::traces::conversation::ToolResult;
use crate::traces::trace::{Format, Rejection};

pub(super) fn read_item(out: &mut Assembler, item: &Value) -> Result<(), Rejection> {
    let Some(kind) = text_field(item, &["type"]) else {
        return Err(Rejection::broken("a message has no role"));
    };
    out.saw(Format::Responses);
    if matches!(kind, "reasoning" | "function_call" | "custom_tool_call") {
        check_turn(out, item)?;
        out.cut_off(sign_of_cut(item));
    }
    let id = text_field(item, &["call_id"]);
    let result = |out: &mut Assembler, content: &Value| {
        let content = plain_text(out, content)?;
        let is_error = item["status"] == "failed" || !item["error"].is_null();
        out.result(Address { id, name: None }, ToolResult { content, is_error });
        Ok(())
    };
    match kind {
        // Some servers put the whole of the thinking into `summary`.
        "reasoning" => {
            let text = reasoning_of(out, item, &["content", "summary"]).unwrap_or_default();
            out.reasoning(without_think_tags(&text))
        }
        "function_call" => add_calls(out, item),
        "custom_tool_call" => {
            let name = text_field(item, &["name"]).unwrap_or_default();
            let key = if name == "python" { "code" } else { "input" };
            let call = with_arguments(out, name, &json!({key: item["input"]}))?;
            out.call(id, call)
        }
        "function_call_output" | "custom_tool_call_output" => result(out, &item["output"]),
        "mcp_call" => {
            add_calls(out, item)?;
            result(out, field(item, &["output", "error"]).unwrap_or(&Value::Null))
        }
        "code_interpreter_call" => {
            let Some(outputs) = item["outputs"].as_array() else {
                return Err(Rejection::unsupported("the interpreter's output was not recorded"));
            };
            let call = with_arguments(out, "python", &json!({"code": item["code"]}))?;
            out.call(id, call)?;
            let logs: Option<Vec<&str>> = outputs.iter().map(|o| o["logs"].as_str()).collect();
            let logs =
                logs.ok_or(Rejection::unsupported("the interpreter's output is not text"))?;
            result(out, &logs.join("\n").into())
        }
        "mcp_list_tools" => Ok(()),
        other => Err(Rejection::unsupported(format!("an item of the unknown type `{other}`"))),
    }
}
