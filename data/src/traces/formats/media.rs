//! Detects pictures, sounds, videos and files in a record. Such a record is rejected, because the
//! conversation without its picture would teach the model to guess.

use serde_json::Value;

use super::fields::field;
use crate::traces::trace::Rejection;

/// The fields of a record or a message that hold media.
const MEDIA_FIELDS: [&str; 7] =
    ["images", "image", "videos", "video", "audios", "audio", "multi_modal_data"];

/// The types of content blocks that hold media, without an `input_` prefix or a `_url` suffix.
const MEDIA_BLOCK_TYPES: [&str; 5] = ["image", "audio", "video", "file", "document"];

/// The field that holds the pictures, sounds or videos of a record or a message, if it has any.
pub fn media_field(holder: &Value) -> Option<&'static str> {
    MEDIA_FIELDS.into_iter().find(|key| !is_empty(&holder[key]))
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.is_empty() || text == "[]",
        Value::Array(list) => list.is_empty(),
        Value::Object(object) => object.is_empty(),
        Value::Bool(_) | Value::Number(_) => false,
    }
}

/// Rejects a record or a message that has media in one of its fields.
pub(super) fn check_no_media_field(holder: &Value) -> Result<(), Rejection> {
    match media_field(holder) {
        Some(key) => {
            Err(Rejection::unsupported(format!("the record has `{key}`, which is not text")))
        }
        None => Ok(()),
    }
}

/// Rejects a content block that holds media. `kind` is the block's type in lower case.
pub(super) fn check_block_is_not_media(block: &Value, kind: &str) -> Result<(), Rejection> {
    let medium = kind.trim_start_matches("input_").trim_end_matches("_url");
    let payload_keys = ["source", "data", "file_id", "file_data", "value", kind, "image_url"];
    // A `file` block counts as media only if it carries a file.
    let is_file_without_payload = medium == "file" && field(block, &payload_keys).is_none();
    if MEDIA_BLOCK_TYPES.contains(&medium) && !is_file_without_payload {
        let detail = format!("a message holds `{kind}` content, which is not text");
        return Err(Rejection::unsupported(detail));
    }
    Ok(())
}
