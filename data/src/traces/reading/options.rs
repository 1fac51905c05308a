//! The user's options for reading traces, and the two that act on a trace after it has been read.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use crate::traces::conversation::{Conversation, Message};
use crate::traces::formats::UNREAD_FIELDS;
use crate::traces::trace::{Rejection, Trace};

/// A user's function that turns a record into a record of a known format, or rejects the record.
pub type Converter = Arc<dyn Fn(&Value) -> Result<Value, Rejection> + Send + Sync>;

/// How to read ambiguous records.
#[derive(Clone, Default)]
pub struct ReadOptions {
    /// The field that holds the messages, with dots between nested keys. By default the reader
    /// searches for the field.
    pub messages_field: Option<String>,
    /// New names for tools, in calls and schemas alike.
    pub rename_tools: BTreeMap<String, String>,
    /// Fields that may be ignored, although their names suggest that they decide what is trained.
    pub harmless_fields: Vec<String>,
    /// Applied to each record before the record is read.
    pub convert: Option<Converter>,
}

/// Rejects a trace whose record had a field that might change what is trained and that the reader
/// did not understand, unless the user has listed the field in `harmless_fields`.
pub(super) fn reject_unknown_fields(
    mut trace: Trace,
    harmless_fields: &[String],
) -> Result<Trace, Rejection> {
    let unread = trace.conversation.metadata.shift_remove(UNREAD_FIELDS).unwrap_or_default();
    for name in unread.as_array().into_iter().flatten().filter_map(Value::as_str) {
        if !harmless_fields.iter().any(|harmless| harmless == name) {
            let detail = format!(
                "`{name}` may decide what is trained; if it does not, name it in \
                 `sft.harmless_fields` or --harmless-field"
            );
            return Err(Rejection::new("unknown field", detail));
        }
    }
    Ok(trace)
}

/// Renames tools in the conversation's schemas, in its calls and in its earlier segments.
pub(super) fn rename_tools(conversation: &mut Conversation, new_names: &BTreeMap<String, String>) {
    if new_names.is_empty() {
        return;
    }

    if let Ok(mut segments) = conversation.earlier_segments() {
        for segment in &mut segments {
            rename_tools(segment, new_names);
        }
        conversation.set_earlier_segments(&segments);
    }

    for tool in &mut conversation.tools {
        if let Some(name) = tool["function"]["name"].as_str()
            && let Some(new_name) = new_names.get(name)
        {
            tool["function"]["name"] = new_name.as_str().into();
        }
    }

    for message in &mut conversation.messages {
        let Message::Assistant(turn) = message else { continue };
        for call in &mut turn.calls {
            if let Some(new_name) = new_names.get(&call.name) {
                call.name.clone_from(new_name);
            }
        }
    }
}
