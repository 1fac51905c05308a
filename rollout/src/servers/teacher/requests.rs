//! Builds the request for a teacher's next turn.
//!
//! Every request repeats all the reasoning so far. A teacher that does not get its reasoning back
//! starts afresh after each tool call.

use serde_json::{Value, json};

use super::chat_api::chat_body;
use super::harmony::{STOP_IDS, render};
use super::history::History;
use super::json::merge;
use super::responses_api::responses_body;
use super::settings::{TeacherApi, TeacherSettings};

pub(super) struct ApiRequest {
    /// The path below the teacher's URL.
    pub(super) path: &'static str,
    pub(super) body: Value,
}

impl TeacherSettings {
    /// Without `max_tokens`, the turn may fill the teacher's context.
    pub(super) fn request(&self, history: History, max_tokens: Option<usize>) -> ApiRequest {
        let mut request = match self.api {
            TeacherApi::Harmony => {
                ApiRequest { path: "/completions", body: harmony_body(self, history, max_tokens) }
            }
            TeacherApi::Responses => {
                ApiRequest { path: "/responses", body: responses_body(self, history, max_tokens) }
            }
            TeacherApi::Chat | TeacherApi::Search | TeacherApi::Local => {
                ApiRequest { path: "/chat/completions", body: chat_body(self, history, max_tokens) }
            }
        };

        request.body["model"] = json!(self.model);
        if let Some(temperature) = self.temperature {
            request.body["temperature"] = temperature.into();
        }
        for (key, value) in &self.extra {
            merge(&mut request.body[key], json!(value));
        }
        request
    }
}

fn harmony_body(settings: &TeacherSettings, history: History, max_tokens: Option<usize>) -> Value {
    let effort = settings.reasoning_effort.as_deref().unwrap_or("medium");
    json!({
        "prompt": render(history.conversation, effort, settings.builtin_python),
        "stop_token_ids": STOP_IDS,
        "return_token_ids": true,
        "skip_special_tokens": false,
        "temperature": 1.0,
        // Null lets the turn fill the context, whereas a missing field means 16 tokens.
        "max_tokens": max_tokens,
    })
}
