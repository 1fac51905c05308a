//! How APIs and trainers record that a reply did not end by itself.

use serde_json::Value;

use super::fields::field;

/// What an API's `finish_reason`, `stop_reason` or `status` says of a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// The model ended it.
    Stop,
    /// It ran into a limit on tokens.
    Length,
    /// The server broke it off.
    Aborted,
    Unknown,
}

impl Finish {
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

/// The sign of being cut off that a record, a response, a message or an item has, if any.
/// Datasets use these keys for other things too, so only the APIs' own words count.
pub(super) fn sign_of_cut(holder: &Value) -> Option<String> {
    let is_cut = |key: &&str| {
        let finish = holder[key].as_str().map(Finish::of);
        matches!(finish, Some(Finish::Length | Finish::Aborted))
    };
    let is_set = |key: &&str| holder[key] == true || field(&holder[key], &["reason"]).is_some();
    let key = ["finish_reason", "stop_reason", "done_reason", "status"].into_iter().find(is_cut);
    let key =
        key.or(["incomplete_details", "is_truncated", "truncated"].into_iter().find(is_set))?;
    Some(format!("`{key}` is {}", holder[key]))
}

/// The same for an API's response, where every ending counts that is not known to be the model's.
pub(super) fn sign_of_cut_response(response: &Value) -> Option<String> {
    let reason = response["choices"][0]["finish_reason"].as_str();
    let reason = reason.filter(|reason| Finish::of(reason) != Finish::Stop);
    let is_open = matches!(response["status"].as_str(), Some("failed" | "in_progress"));
    let reason = reason.or(response["status"].as_str().filter(|_| is_open));
    reason.map(|reason| format!("the response ended with `{reason}`")).or(sign_of_cut(response))
}
