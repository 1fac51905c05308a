//! Recognises a reply that was cut off, from the fields in which APIs and trainers record how it
//! ended.

use serde_json::Value;

use super::fields::field;

/// The fields that name the way in which a reply ended.
const FINISH_KEYS: [&str; 4] = ["finish_reason", "stop_reason", "done_reason", "status"];
/// The fields that are true, or hold a `reason`, if a reply was truncated.
const TRUNCATION_KEYS: [&str; 3] = ["incomplete_details", "is_truncated", "truncated"];

/// What an API's `finish_reason`, `stop_reason` or `status` says of a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// The model ended the reply.
    Stop,
    /// The reply reached a token limit.
    Length,
    /// The server broke the reply off.
    Aborted,
    /// A reason that none of the known APIs uses.
    Unknown,
}

impl Finish {
    /// Classifies an API's word for an ending, in upper or lower case.
    pub fn of(reason: &str) -> Self {
        match reason.to_lowercase().as_str() {
            "" | "stop" | "end_turn" | "stop_sequence" | "eos" | "eos_token" | "completed"
            | "complete" | "tool_calls" | "tool_call" | "tool_use" | "function_call" => Self::Stop,
            "length"
            | "max_tokens"
            | "max_output_tokens"
            | "model_length"
            | "incomplete"
            | "truncated"
            | "model_context_window_exceeded" => Self::Length,
            "abort"
            | "aborted"
            | "cancelled"
            | "content_filter"
            | "error"
            | "refusal"
            | "safety"
            | "insufficient_system_resource" => Self::Aborted,
            _ => Self::Unknown,
        }
    }
}

/// Describes the field, if any, that marks a record, a response, a message or an item as cut off.
/// Datasets use the same keys for other things too, so only the values that APIs use count.
pub(super) fn cut_off_sign(holder: &Value) -> Option<String> {
    let finish_key = FINISH_KEYS.into_iter().find(|key| {
        let finish = holder[key].as_str().map(Finish::of);
        matches!(finish, Some(Finish::Length | Finish::Aborted))
    });
    let truncation_key = TRUNCATION_KEYS
        .into_iter()
        .find(|key| holder[key] == true || field(&holder[key], &["reason"]).is_some());

    let key = finish_key.or(truncation_key)?;
    Some(format!("`{key}` is {}", holder[key]))
}

/// A stricter [`cut_off_sign`] for an API's response, where an unknown finish reason counts too.
pub(super) fn response_cut_off_sign(response: &Value) -> Option<String> {
    let finish_reason = response["choices"][0]["finish_reason"].as_str();
    let bad_reason = finish_reason.filter(|reason| Finish::of(reason) != Finish::Stop);
    let bad_status =
        response["status"].as_str().filter(|status| matches!(*status, "failed" | "in_progress"));

    match bad_reason.or(bad_status) {
        Some(reason) => Some(format!("the response ended with `{reason}`")),
        None => cut_off_sign(response),
    }
}
