//! Finds the request and the response in a logged call to one of three APIs: OpenAI's Chat
//! Completions, OpenAI's Responses or Anthropic's Messages.

use std::borrow::Cow;

use serde_json::Value;

use super::fields::field;
use super::python_literal::unpacked;

const REQUEST_KEYS: [&str; 3] = ["request", "responses_create_params", "request_body"];
const RESPONSE_KEYS: [&str; 2] = ["response", "response_body"];
/// Loggers put the body of an HTTP message under one of these keys.
const ENVELOPE_KEYS: [&str; 3] = ["body", "data", "payload"];
/// The keys that can only hold a request's messages. The Responses API uses `input`, which is also
/// a common name for other columns.
pub(super) const MESSAGE_LIST_KEYS: [&str; 3] = ["messages", "conversations", "conversation"];

/// The request in a logged call. For any other record, the record itself.
pub(super) fn request_of(record: &Value) -> Cow<'_, Value> {
    unwrap_part(record, &REQUEST_KEYS)
}

/// The response in a logged call. For any other record, the record itself.
pub(super) fn response_of(record: &Value) -> Cow<'_, Value> {
    unwrap_part(record, &RESPONSE_KEYS)
}

/// Whether `request` has messages under any of the usual keys.
pub(super) fn has_messages(request: &Value) -> bool {
    field(request, &MESSAGE_LIST_KEYS).is_some() || field(request, &["input"]).is_some()
}

/// The object under one of `keys`, or else the record itself, taken out of any logger's envelope.
fn unwrap_part<'a>(record: &'a Value, keys: &[&str]) -> Cow<'a, Value> {
    let part = object_field(record, keys).unwrap_or(Cow::Borrowed(record));
    if has_messages(&part) {
        return part;
    }
    match object_field(&part, &ENVELOPE_KEYS) {
        Some(body) => Cow::Owned(body.into_owned()),
        None => part,
    }
}

/// The first of `keys` that is present, if it holds an object as data or as text.
fn object_field<'a>(holder: &'a Value, keys: &[&str]) -> Option<Cow<'a, Value>> {
    field(holder, keys).map(unpacked).filter(|value| value.is_object())
}

/// The new messages in an API's response. `None` if `response` is not such a response.
pub(super) fn response_messages(response: &Value) -> Option<Vec<&Value>> {
    // Chat Completions.
    if let Some(message) = response["choices"][0].get("message") {
        return Some(vec![message]);
    }
    // Anthropic's response is the message itself.
    if response["role"] == "assistant" && response.get("stop_reason").is_some() {
        return Some(vec![response]);
    }

    // Responses.
    let mut items: Vec<&Value> = Vec::new();
    for entry in response["output"].as_array()? {
        match entry {
            // NeMo Gym has a list for each step, which may repeat the items of the earlier steps.
            Value::Array(step) => {
                let repeats_earlier = step.iter().take(items.len()).eq(items.iter().copied());
                let repeated = if repeats_earlier { items.len() } else { 0 };
                items.extend(step.iter().skip(repeated));
            }
            item => items.push(item),
        }
    }
    let are_items = items.iter().all(|item| item["type"].is_string() || item["role"].is_string());
    are_items.then_some(items)
}
