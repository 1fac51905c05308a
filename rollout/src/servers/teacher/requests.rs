//! What each API is sent, and where its answer holds the reply. Every request repeats all the
//! reasoning so far: a teacher that does not get it back starts afresh after each tool call.

use std::collections::{BTreeMap, VecDeque};

use anyhow::{Result, ensure};
use arc_data::traces::{Conversation, Finish, Message, Turn, python_json};
use serde_json::{Value, json};

use super::harmony;
use super::ledger::{Native, Usage};
use super::settings::{TeacherApi, TeacherSettings};

/// A conversation as one teacher has taken part in it.
#[derive(Clone, Copy)]
pub(super) struct History<'a> {
    pub(super) conversation: &'a Conversation,
    /// By their places among the messages, the turns that it wrote. Their ids, signatures and
    /// encrypted reasoning go back as they came.
    pub(super) natives: &'a BTreeMap<usize, Value>,
    /// Data URLs that go with the user's first message.
    pub(super) images: &'a [String],
    /// That of a game's present board. It follows the last message, and earlier ones are not sent again.
    pub(super) board: Option<&'a str>,
}

impl History<'_> {
    fn has_images_at(&self, place: usize) -> bool {
        let is_user = |message: &Message| matches!(message, Message::User(_));
        !self.images.is_empty()
            && self.conversation.messages.iter().position(is_user) == Some(place)
    }

    /// A user's message with the board, whose parts an API spells so.
    fn board_message(&self, text_type: &str, image: fn(&str) -> Value) -> Option<Value> {
        let text = json!({"type": text_type, "text": "The board now:"});
        Some(json!({"role": "user", "content": [text, image(self.board?)]}))
    }

    /// Without the `return` that transformers' schemas have, which no API knows.
    fn tools(&self) -> Vec<Value> {
        let mut tools = self.conversation.tools.clone();
        for function in tools.iter_mut().filter_map(|tool| tool["function"].as_object_mut()) {
            function.shift_remove("return");
        }
        tools
    }
}

impl TeacherSettings {
    /// The path and body of a request for the next turn.
    pub(super) fn request(
        &self,
        history: History,
        max_tokens: Option<usize>,
    ) -> (&'static str, Value) {
        let (tools, effort) = (&history.tools(), &self.reasoning_effort);
        let (path, mut body) = match self.api {
            TeacherApi::Harmony => {
                let effort = effort.as_deref().unwrap_or("medium");
                let body = json!({
                    "prompt": harmony::render(history.conversation, effort, self.builtin_python),
                    "stop_token_ids": harmony::STOP_IDS,
                    "return_token_ids": true,
                    "skip_special_tokens": false,
                    "temperature": 1.0,
                    // Null lets the turn fill the context. Left out, it would be 16.
                    "max_tokens": max_tokens,
                });
                ("/completions", body)
            }
            TeacherApi::Responses => {
                let flat = |tool: &Value| {
                    let mut flat = tool["function"].clone();
                    flat["type"] = "function".into();
                    flat
                };
                let body = json!({
                    "input": items(history),
                    "tools": (!tools.is_empty()).then(|| Value::from_iter(tools.iter().map(flat))),
                    "reasoning": effort.as_ref().map(|effort| json!({"effort": effort})),
                    "store": false,
                    "include": ["reasoning.encrypted_content"],
                    "max_output_tokens": max_tokens.map(|tokens| tokens.max(16)),
                });
                ("/responses", without_nulls(body))
            }
            TeacherApi::Chat | TeacherApi::Search => {
                let body = json!({
                    "messages": messages(history, &self.reasoning_fields),
                    "tools": (!tools.is_empty()).then_some(tools),
                    "reasoning_effort": effort,
                    "max_completion_tokens": max_tokens,
                });
                ("/chat/completions", without_nulls(body))
            }
        };
        body["model"] = self.model.clone().into();
        if let Some(temperature) = self.temperature {
            body["temperature"] = temperature.into();
        }
        for (key, value) in &self.extra {
            merge(&mut body[key], json!(value));
        }
        (path, body)
    }

    /// Fails for an answer that holds no finished reply, as a proxy gives with status 200.
    pub(super) fn reply_in(&self, answer: &Value) -> Result<Native> {
        let choice = &answer["choices"][0];
        let (reply, ending) = match self.api {
            TeacherApi::Responses => (answer["output"].clone(), &answer["status"]),
            TeacherApi::Harmony => {
                match serde_json::from_value::<Vec<u32>>(choice["token_ids"].clone()) {
                    Ok(ids) => (harmony::decode(&ids).into(), &choice["finish_reason"]),
                    Err(_) => (choice["text"].clone(), &choice["finish_reason"]),
                }
            }
            TeacherApi::Chat | TeacherApi::Search => {
                let mut message = choice["message"].clone();
                if message.is_object() {
                    message["role"] = "assistant".into();
                }
                (message, &choice["finish_reason"])
            }
        };
        let ending = ending.as_str().unwrap_or_default();
        ensure!(answer.is_object(), "its answer is not valid JSON");
        ensure!(!reply.is_null(), "its answer holds no reply");
        let ending = answer["incomplete_details"]["reason"].as_str().unwrap_or(ending);
        let finish = Finish::of(ending);
        ensure!(
            matches!(finish, Finish::Stop | Finish::Length),
            "its reply ends with `{ending:.60}`"
        );
        Ok(Native { reply, was_cut: finish == Finish::Length }.within_limit())
    }
}

/// A server that does not count is taken to make a token of three bytes.
pub(super) fn usage_of(request: &Value, answer: &Value) -> Usage {
    let count = |keys: [&str; 2], of: &Value| {
        let counted = keys.iter().find_map(|key| answer["usage"][key].as_u64());
        counted.unwrap_or_else(|| of.to_string().len() as u64 / 3)
    };
    let input_tokens = count(["prompt_tokens", "input_tokens"], request);
    // Some count thinking only in the total.
    let rest = answer["usage"]["total_tokens"].as_u64().unwrap_or(0).saturating_sub(input_tokens);
    let output_tokens = count(["completion_tokens", "output_tokens"], answer).max(rest);
    Usage { replies: 1, input_tokens, output_tokens, ..Usage::default() }
}

/// A table adds to the object that is there, and anything else replaces it.
fn merge(own: &mut Value, extra: Value) {
    match extra {
        Value::Object(keys) if own.is_object() => {
            keys.into_iter().for_each(|(key, value)| merge(&mut own[key], value));
        }
        other => *own = other,
    }
}

fn without_nulls(mut body: Value) -> Value {
    body.as_object_mut().into_iter().for_each(|body| body.retain(|_, value| !value.is_null()));
    body
}

fn messages(history: History, reasoning_fields: &[String]) -> Vec<Value> {
    let mut unanswered = VecDeque::new();
    let write = |(place, message): (usize, &Message)| match message {
        Message::System(text) => json!({"role": "system", "content": text}),
        Message::User(text) if history.has_images_at(place) => {
            let images = history.images.iter().map(|url| chat_image(url));
            let parts = [json!({"type": "text", "text": text})].into_iter().chain(images);
            json!({"role": "user", "content": Value::from_iter(parts)})
        }
        Message::User(text) => json!({"role": "user", "content": text}),
        Message::Tool(result) => {
            json!({"role": "tool", "tool_call_id": unanswered.pop_front(), "content": result.content})
        }
        Message::Assistant(turn) => {
            let native = history.natives.get(&place).unwrap_or(&Value::Null);
            let mut message = json!({"role": "assistant", "content": turn.content});
            for field in reasoning_fields.iter().filter(|_| !turn.reasoning.is_empty()) {
                message[field] = turn.reasoning.clone().into();
            }
            message["reasoning_details"] = native["reasoning_details"].clone();
            let mut calls = Vec::new();
            for (index, call) in turn.calls.iter().enumerate() {
                let given = &native["tool_calls"][index];
                let mut entry = if given.is_object() { given.clone() } else { json!({}) };
                entry["id"] = call_id(&given["id"], place, index);
                entry["type"] = "function".into();
                entry["function"] =
                    json!({"name": call.name, "arguments": python_json(&call.arguments)});
                unanswered.push_back(entry["id"].clone());
                calls.push(entry);
            }
            message["tool_calls"] = (!calls.is_empty()).then_some(calls).into();
            without_nulls(message)
        }
    };
    let written = history.conversation.messages.iter().enumerate().map(write);
    written.chain(history.board_message("text", chat_image)).collect()
}

fn chat_image(url: &str) -> Value {
    json!({"type": "image_url", "image_url": {"url": url}})
}

fn input_image(url: &str) -> Value {
    json!({"type": "input_image", "image_url": url, "detail": "auto"})
}

fn items(history: History) -> Vec<Value> {
    let (mut items, mut unanswered) = (Vec::new(), VecDeque::new());
    for (place, message) in history.conversation.messages.iter().enumerate() {
        match message {
            Message::System(text) => items.push(json!({"role": "system", "content": text})),
            Message::User(text) => {
                let images = history.images.iter().filter(|_| history.has_images_at(place));
                let images = images.map(|url| input_image(url));
                let parts = [json!({"type": "input_text", "text": text})].into_iter().chain(images);
                items.push(json!({"role": "user", "content": Value::from_iter(parts)}));
            }
            Message::Tool(result) => {
                let id = unanswered.pop_front();
                items.push(json!({"type": "function_call_output", "call_id": id, "output": result.content}));
            }
            Message::Assistant(turn) => {
                let turn = turn_items(turn, history.natives.get(&place), place);
                unanswered.extend(turn.iter().filter_map(|item| item.get("call_id").cloned()));
                items.extend(turn);
            }
        }
    }
    items.extend(history.board_message("input_text", input_image));
    items
}

fn turn_items(turn: &Turn, native: Option<&Value>, place: usize) -> Vec<Value> {
    let given = |kind: &str| -> Vec<Value> {
        let all = native.and_then(Value::as_array).into_iter().flatten();
        all.filter(|item| item["type"] == kind).cloned().map(without_nulls).collect()
    };
    let mut items = given("reasoning");
    if items.is_empty() && !turn.reasoning.is_empty() {
        let content = json!([{"type": "reasoning_text", "text": turn.reasoning}]);
        items.push(json!({"type": "reasoning", "id": format!("rs_{place}"), "summary": [], "content": content}));
    }
    if !turn.content.is_empty() {
        let phase = given("message").pop().map(|mut message| message["phase"].take());
        items.push(without_nulls(
            json!({"role": "assistant", "content": turn.content, "phase": phase}),
        ));
    }
    let calls = given("function_call");
    for (index, call) in turn.calls.iter().enumerate() {
        let mut item = calls.get(index).cloned().unwrap_or(json!({"type": "function_call"}));
        item["call_id"] = call_id(&item["call_id"], place, index);
        (item["name"], item["arguments"]) =
            (call.name.clone().into(), python_json(&call.arguments).into());
        items.push(item);
    }
    items
}

fn call_id(given: &Value, place: usize, index: usize) -> Value {
    let given = given.as_str().filter(|id| !id.is_empty());
    given.map_or(format!("call_{place}_{index}"), Into::into).into()
}
