//! Finds the field of a record that holds its messages.

use std::borrow::Cow;

use serde_json::{Map, Value};

use super::api_calls::MESSAGE_LIST_KEYS;
use super::fields::{field, text_field};
use super::harmony::is_harmony;
use super::messages::ROLE_KEYS;
use super::python_literal::{parse_leniently, unpacked};
use crate::traces::trace::Rejection;

/// The detail of the rejection when the search finds nothing.
pub(super) const NO_MESSAGES: &str =
    "the record has no list of messages; name one with --messages-field";

/// Returns a list of messages, a prompt as plain text, or Harmony text. `messages_field` is the
/// user's choice of field, if any.
pub(super) fn find_messages<'a>(
    record: &'a Value,
    request: &'a Value,
    messages_field: Option<&str>,
) -> Result<Cow<'a, Value>, Rejection> {
    if let Some(path) = messages_field {
        return find_by_path(record, request, path);
    }
    if record.is_array() || record.as_str().is_some_and(is_harmony) {
        return Ok(Cow::Borrowed(record));
    }

    let list_keys = keys_of_message_lists(record);
    // An `input` may be the text of a request, or just some column beside the messages.
    let input = field(request, &["input"])
        .filter(|input| list_keys.is_empty() || is_list_of_messages(input));
    match field(request, &MESSAGE_LIST_KEYS).or(input) {
        Some(messages) => parse_if_text(messages),
        None => find_by_content(record, &list_keys),
    }
}

/// Follows a path of keys that are joined by dots, or else looks `path` up in the request.
fn find_by_path<'a>(
    record: &'a Value,
    request: &'a Value,
    path: &str,
) -> Result<Cow<'a, Value>, Rejection> {
    let in_record = path.split('.').try_fold(record, |value, key| field(value, &[key]));
    match in_record.or_else(|| field(request, &[path])) {
        Some(messages) => Ok(unpacked(messages)),
        None => Err(Rejection::broken(format!("the record has no field `{path}`"))),
    }
}

/// Text that starts like a list of messages must parse. It would otherwise pass for a user's
/// prompt.
fn parse_if_text(messages: &Value) -> Result<Cow<'_, Value>, Rejection> {
    match messages.as_str() {
        Some(text) if text.starts_with("[{") => match parse_leniently(text) {
            Ok((parsed, _)) => Ok(Cow::Owned(parsed)),
            Err(cause) => Err(Rejection::broken(format!("the record's messages are {cause}"))),
        },
        _ => Ok(unpacked(messages)),
    }
}

/// Searches a record that has none of the usual keys. `list_keys` are its fields that hold
/// messages.
fn find_by_content<'a>(record: &'a Value, list_keys: &[&str]) -> Result<Cow<'a, Value>, Rejection> {
    // If no list exists, or the only list is the reply, the conversation starts with a text.
    if matches!(list_keys, [] | ["completion" | "chosen"]) {
        let mut values = record.as_object().into_iter().flat_map(Map::values);
        let harmony_text =
            values.find(|value| value.as_str().is_some_and(|text| text.starts_with("<|start|>")));
        if let Some(prompt) = harmony_text.or(field(record, &["prompt"])) {
            return Ok(unpacked(prompt));
        }
    }

    match list_keys {
        [] => Err(Rejection::broken(NO_MESSAGES)),
        [only_key] => Ok(unpacked(&record[only_key])),
        ["prompt", "completion" | "chosen"] | ["completion" | "chosen", "prompt"] => {
            Ok(unpacked(&record["prompt"]))
        }
        _ => {
            let keys = list_keys.join("`, `");
            Err(Rejection::broken(format!(
                "`{keys}` all hold messages; choose with --messages-field"
            )))
        }
    }
}

/// Whether `value` is a chat message, or a Responses item with thinking, a call or a result.
pub(super) fn is_message(value: &Value) -> bool {
    let kind = text_field(value, &["type"]).unwrap_or_default();
    text_field(value, &ROLE_KEYS).is_some()
        || kind == "reasoning"
        || kind.starts_with("function_call")
}

/// Whether `value` is a list whose first element has a role.
pub(super) fn is_list_of_messages(value: &Value) -> bool {
    text_field(&value[0], &ROLE_KEYS).is_some()
}

/// The record's fields that hold lists of messages, apart from the rejected reply of a preference
/// pair.
pub(super) fn keys_of_message_lists(record: &Value) -> Vec<&str> {
    let fields = record.as_object().into_iter().flatten();
    fields
        .filter(|(key, value)| {
            !key.starts_with("rejected") && is_list_of_messages(&unpacked(value))
        })
        .map(|(key, _)| key.as_str())
        .collect()
}
