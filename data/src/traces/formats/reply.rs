//! One live reply of a model's API, read as a stored one would be.

use serde_json::Value;

use super::assembler::Assembler;
use super::harmony::read_completion;
use super::messages::read_message;
use crate::traces::conversation::{Message, Turn};
use crate::traces::trace::{Note, Rejection};

#[derive(Clone, Debug, PartialEq)]
pub struct ApiReply {
    /// A call whose arguments cannot be read has none.
    pub turn: Turn,
    /// Whether a call's header or arguments were broken.
    pub was_mended: bool,
}

/// Reads a chat message, a list of Responses items, or a string with a Harmony completion.
pub fn read_api_reply(reply: &Value) -> Result<ApiReply, Rejection> {
    let mut out = Assembler::default();
    out.is_live = true;
    match reply {
        Value::String(text) => read_completion(&mut out, text)?,
        Value::Array(items) => items.iter().try_for_each(|item| read_message(&mut out, item))?,
        message => read_message(&mut out, message)?,
    }
    // Whatever follows is made up: a server that misses a stop token lets the model play the tool.
    let turn = match out.messages.first() {
        Some(Message::Assistant(turn)) => turn.clone(),
        Some(_) => return Err(Rejection::broken("it is not the assistant's")),
        None => Turn::default(),
    };
    Ok(ApiReply { turn, was_mended: out.notes.contains_key(&Note::MendedCall) })
}
