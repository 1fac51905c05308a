//! Everything from which a request for a teacher's next turn is built, whatever the API.

use std::collections::BTreeMap;

use arc_data::traces::{Conversation, Message};
use serde_json::Value;

/// The text that introduces the picture of a game's board.
pub(super) const BOARD_CAPTION: &str = "The board now:";

/// A conversation, with the parts that only the teacher sees.
#[derive(Clone, Copy)]
pub(super) struct History<'a> {
    pub(super) conversation: &'a Conversation,
    /// The teacher's own replies as the API returned them, by their index among the messages. Their
    /// ids, signatures and encrypted reasoning are sent back unchanged.
    pub(super) native_replies: &'a BTreeMap<usize, Value>,
    /// Data URLs of the pictures that go with the user's first message.
    pub(super) prompt_images: &'a [String],
    /// The data URL of a game's present board. The board follows the last message, and earlier
    /// boards are not sent again.
    pub(super) board_image: Option<&'a str>,
}

impl History<'_> {
    /// The pictures that go with a message.
    pub(super) fn images_at(&self, message_index: usize) -> &[String] {
        let is_user = |message: &Message| matches!(message, Message::User(_));
        let first_user_index = self.conversation.messages.iter().position(is_user);
        if first_user_index == Some(message_index) { self.prompt_images } else { &[] }
    }

    /// The tools' schemas, without the `return` field that transformers adds and no API knows.
    pub(super) fn tools(&self) -> Vec<Value> {
        let mut tools = self.conversation.tools.clone();
        for tool in &mut tools {
            if let Some(function) = tool["function"].as_object_mut() {
                function.shift_remove("return");
            }
        }
        tools
    }
}

/// The id that the API gave a tool call, or else an id made from the call's position.
pub(super) fn call_id(native_id: &Value, message_index: usize, call_index: usize) -> Value {
    match native_id.as_str() {
        Some(id) if !id.is_empty() => id.into(),
        _ => format!("call_{message_index}_{call_index}").into(),
    }
}
