//! A conversation as the body of a request to the Chat Completions API.

use std::collections::VecDeque;

use arc_data::traces::{Message, Turn, python_json};
use serde_json::{Value, json};

use super::history::{BOARD_CAPTION, History, call_id};
use super::json::without_nulls;
use super::settings::TeacherSettings;

pub(super) fn chat_body(
    settings: &TeacherSettings,
    history: History,
    max_tokens: Option<usize>,
) -> Value {
    let tools = history.tools();
    without_nulls(json!({
        "messages": messages(history, &settings.reasoning_fields),
        "tools": (!tools.is_empty()).then_some(tools),
        "reasoning_effort": settings.reasoning_effort,
        "max_completion_tokens": max_tokens,
    }))
}

fn messages(history: History, reasoning_fields: &[String]) -> Vec<Value> {
    let mut messages = Vec::new();
    // Tool results come in the order of their calls.
    let mut unanswered_ids = VecDeque::new();

    for (index, message) in history.conversation.messages.iter().enumerate() {
        messages.push(match message {
            Message::System(text) => json!({"role": "system", "content": text}),
            Message::User(text) => user_message(text, history.images_at(index)),
            Message::Tool(result) => {
                let id = unanswered_ids.pop_front();
                json!({"role": "tool", "tool_call_id": id, "content": result.content})
            }
            Message::Assistant(turn) => {
                let native = history.native_replies.get(&index).unwrap_or(&Value::Null);
                let calls = tool_calls(turn, native, index);
                unanswered_ids.extend(calls.iter().map(|call| call["id"].clone()));
                assistant_message(turn, native, calls, reasoning_fields)
            }
        });
    }

    if let Some(board) = history.board_image {
        messages.push(user_message(BOARD_CAPTION, &[board]));
    }
    messages
}

fn user_message(text: &str, image_urls: &[impl AsRef<str>]) -> Value {
    if image_urls.is_empty() {
        return json!({"role": "user", "content": text});
    }

    let mut parts = vec![json!({"type": "text", "text": text})];
    for url in image_urls {
        parts.push(json!({"type": "image_url", "image_url": {"url": url.as_ref()}}));
    }
    json!({"role": "user", "content": parts})
}

/// `native` is the turn as the API returned it, or null if another model wrote the turn.
fn assistant_message(
    turn: &Turn,
    native: &Value,
    calls: Vec<Value>,
    reasoning_fields: &[String],
) -> Value {
    let mut message = json!({"role": "assistant", "content": turn.content});
    if !turn.reasoning.is_empty() {
        for field in reasoning_fields {
            message[field] = json!(turn.reasoning);
        }
    }
    message["reasoning_details"] = native["reasoning_details"].clone();
    message["tool_calls"] = (!calls.is_empty()).then_some(calls).into();
    without_nulls(message)
}

/// Each call starts as a copy of the native call, so that the provider's own fields go back too.
fn tool_calls(turn: &Turn, native: &Value, message_index: usize) -> Vec<Value> {
    let mut calls = Vec::new();
    for (call_index, call) in turn.calls.iter().enumerate() {
        let native_call = &native["tool_calls"][call_index];
        let mut entry = if native_call.is_object() { native_call.clone() } else { json!({}) };
        entry["id"] = call_id(&native_call["id"], message_index, call_index);
        entry["type"] = "function".into();
        entry["function"] = json!({"name": call.name, "arguments": python_json(&call.arguments)});
        calls.push(entry);
    }
    calls
}
