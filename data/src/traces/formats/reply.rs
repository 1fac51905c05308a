//! Reads one reply of a running model's API, with the same code that reads stored traces.

use serde_json::Value;

use super::assembler::Assembler;
use super::harmony::read_completion;
use super::messages::read_message;
use crate::traces::conversation::{Message, Turn};
use crate::traces::trace::{Note, Rejection};

/// The assistant's turn in an API's reply.
#[derive(Clone, Debug, PartialEq)]
pub struct ApiReply {
    /// A call whose arguments could not be read is kept, with no arguments.
    pub turn: Turn,
    /// Whether a call's header or arguments were broken.
    pub was_mended: bool,
}

/// Reads a chat message, a list of Responses items, or a string with a Harmony completion.
pub fn read_api_reply(reply: &Value) -> Result<ApiReply, Rejection> {
    let mut assembler = Assembler::default();
    assembler.is_live = true;
    match reply {
        Value::String(text) => read_completion(&mut assembler, text)?,
        Value::Array(items) => {
            for item in items {
                read_message(&mut assembler, item)?;
            }
        }
        message => read_message(&mut assembler, message)?,
    }

    // Only the first turn is real. A server that misses a stop token lets the model go on and
    // invent tool results.
    let turn = match assembler.messages.first() {
        Some(Message::Assistant(turn)) => turn.clone(),
        Some(_) => return Err(Rejection::broken("the reply is not the assistant's")),
        None => Turn::default(),
    };
    Ok(ApiReply { turn, was_mended: assembler.notes.contains_key(&Note::MendedCall) })
}
