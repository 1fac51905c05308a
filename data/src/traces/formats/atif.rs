//! Converts a trajectory in the Agent Trajectory Interchange Format (ATIF) to an ordinary record
//! with `messages`.

use serde_json::{Value, json};

use super::fields::{elements, field, text_field};
use crate::traces::trace::Rejection;

/// Returns `None` if `record` is not an ATIF trajectory.
pub(super) fn from_atif(record: &Value) -> Result<Option<Value>, Rejection> {
    let version = text_field(record, &["schema_version"]).unwrap_or_default();
    if !version.starts_with("ATIF") || !record["steps"].is_array() {
        return Ok(None);
    }

    let mut messages = Vec::new();
    for step in elements(&record["steps"]) {
        if step["source"] != "agent" {
            messages.push(json!({"role": step["source"], "content": step["message"]}));
        } else if step["is_copied_context"] == true {
            return Err(Rejection::unsupported("a step is copied from an earlier trajectory"));
        } else {
            messages.extend(messages_of_agent_step(step));
        }
    }

    let agent = &record["agent"];
    Ok(Some(json!({
        "messages": messages,
        "tools": agent["tool_definitions"],
        "teacher": field(agent, &["model_name"]),
    })))
}

/// The assistant's message, followed by a message for each result that the step observed.
fn messages_of_agent_step(step: &Value) -> Vec<Value> {
    let mut calls = Vec::new();
    for call in elements(&step["tool_calls"]) {
        calls.push(json!({
            "id": call["tool_call_id"],
            "name": call["function_name"],
            "arguments": call["arguments"],
        }));
    }

    let mut messages = vec![json!({
        "role": "assistant",
        "content": step["message"],
        "reasoning": step["reasoning_content"],
        "tool_calls": calls,
    })];

    // An observation that follows no call cannot be a tool's result, so it becomes a user message.
    let result_role = if calls.is_empty() { "user" } else { "tool" };
    for result in elements(&step["observation"]["results"]) {
        messages.push(json!({
            "role": result_role,
            "tool_call_id": result["source_call_id"],
            "content": result["content"],
        }));
    }
    messages
}
