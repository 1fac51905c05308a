//! A conversation as the body of a request to the Responses API, whose input is a flat list of
//! items. A turn becomes separate items for its reasoning, its text and each of its tool calls.

use std::collections::VecDeque;

use arc_data::traces::{Message, Turn, python_json};
use serde_json::{Value, json};

use super::history::{BOARD_CAPTION, History, call_id};
use super::json::without_nulls;
use super::settings::TeacherSettings;

/// The lowest `max_output_tokens` that the API accepts.
const MIN_OUTPUT_TOKENS: usize = 16;

pub(super) fn responses_body(
    settings: &TeacherSettings,
    history: History,
    max_tokens: Option<usize>,
) -> Value {
    let tools: Vec<Value> = history.tools().iter().map(flat_tool).collect();
    without_nulls(json!({
        "input": input_items(history),
        "tools": (!tools.is_empty()).then_some(tools),
        "reasoning": settings.reasoning_effort.as_ref().map(|effort| json!({"effort": effort})),
        "store": false,
        "include": ["reasoning.encrypted_content"],
        "max_output_tokens": max_tokens.map(|tokens| tokens.max(MIN_OUTPUT_TOKENS)),
    }))
}

/// This API takes a function's schema at the top level of the tool, and not under `function`.
fn flat_tool(tool: &Value) -> Value {
    let mut flat = tool["function"].clone();
    flat["type"] = "function".into();
    flat
}

fn input_items(history: History) -> Vec<Value> {
    let mut items = Vec::new();
    // Tool results come in the order of their calls.
    let mut unanswered_ids = VecDeque::new();

    for (index, message) in history.conversation.messages.iter().enumerate() {
        match message {
            Message::System(text) => items.push(json!({"role": "system", "content": text})),
            Message::User(text) => items.push(user_item(text, history.images_at(index))),
            Message::Tool(result) => items.push(json!({
                "type": "function_call_output",
                "call_id": unanswered_ids.pop_front(),
                "output": result.content,
            })),
            Message::Assistant(turn) => {
                for item in turn_items(turn, history.native_replies.get(&index), index) {
                    unanswered_ids.extend(item.get("call_id").cloned());
                    items.push(item);
                }
            }
        }
    }

    if let Some(board) = history.board_image {
        items.push(user_item(BOARD_CAPTION, &[board]));
    }
    items
}

fn user_item(text: &str, image_urls: &[impl AsRef<str>]) -> Value {
    let mut parts = vec![json!({"type": "input_text", "text": text})];
    for url in image_urls {
        parts.push(json!({"type": "input_image", "image_url": url.as_ref(), "detail": "auto"}));
    }
    json!({"role": "user", "content": parts})
}

/// `native` is the turn as the API returned it, or `None` if another model wrote the turn.
fn turn_items(turn: &Turn, native: Option<&Value>, message_index: usize) -> Vec<Value> {
    let mut items = native_items(native, "reasoning");
    if items.is_empty() && !turn.reasoning.is_empty() {
        items.push(json!({
            "type": "reasoning",
            "id": format!("rs_{message_index}"),
            "summary": [],
            "content": [{"type": "reasoning_text", "text": turn.reasoning}],
        }));
    }

    if !turn.content.is_empty() {
        // The phase tells commentary from a final answer.
        let phase = native_items(native, "message").last().map(|message| message["phase"].clone());
        let message = json!({"role": "assistant", "content": turn.content, "phase": phase});
        items.push(without_nulls(message));
    }

    let native_calls = native_items(native, "function_call");
    for (call_index, call) in turn.calls.iter().enumerate() {
        let native_call = native_calls.get(call_index).cloned();
        let mut item = native_call.unwrap_or_else(|| json!({"type": "function_call"}));
        item["call_id"] = call_id(&item["call_id"], message_index, call_index);
        item["name"] = json!(call.name);
        item["arguments"] = python_json(&call.arguments).into();
        items.push(item);
    }
    items
}

fn native_items(native: Option<&Value>, item_type: &str) -> Vec<Value> {
    let Some(items) = native.and_then(Value::as_array) else { return Vec::new() };
    items.iter().filter(|item| item["type"] == item_type).cloned().map(without_nulls).collect()
}
