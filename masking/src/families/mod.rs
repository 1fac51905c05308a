//! The syntax of each family. A template in `templates/` writes the same text in Jinja.

mod chatml;
mod gemma4;
mod gemma4_notation;
mod harmony;
mod harmony_tools;
mod llama3;
mod qwen2_5;
mod qwen3;
mod qwen3_5;

use arc_data::traces::{Message, Turn};
use serde_json::Value;

use crate::family::ChatFamily;
use crate::parse::Parsed;
use crate::vocabulary::{Builder, Vocabulary};

pub(crate) use gemma4::Gemma4;
pub(crate) use harmony::Harmony;
pub(crate) use llama3::Llama3;
pub(crate) use qwen2_5::Qwen2_5;
pub use qwen3::CHAT_TEMPLATE;
pub(crate) use qwen3::Qwen3;
pub(crate) use qwen3_5::Qwen3_5;

pub(crate) trait Syntax: Send + Sync {
    fn family(&self) -> ChatFamily;

    /// The tags that a vocabulary must have tokens for. Other tags may be spelled out.
    fn markers(&self) -> &'static [&'static str];

    /// The tags that end a turn. The first is the usual one, and is among the markers.
    fn stops(&self) -> &'static [&'static str];

    fn template(&self) -> String;

    /// Writes the system message and the tools, and returns the messages that it left.
    fn preamble<'a>(
        &self,
        text: &mut Builder,
        messages: &'a [Message],
        tools: &[Value],
    ) -> &'a [Message];

    /// Writes messages that are not the assistant's. `last_turn` has the ids of the turn before
    /// them, with its stop token, and is empty at the start of a conversation.
    fn context(&self, text: &mut Builder, last_turn: &[u32], messages: &[Message]);

    /// Writes what prompts a turn. It is never empty and never trained, so it parts the turns.
    fn header(&self, text: &mut Builder, context: TurnContext);

    /// Writes a turn. Its last token, and no other, has the role of a stop.
    fn turn(&self, text: &mut Builder, turn: &Turn, context: TurnContext);

    /// Reads `ids`, which `stop` followed unless they were cut off.
    fn parse(
        &self,
        vocabulary: &Vocabulary,
        ids: &[u32],
        stop: Option<u32>,
        context: TurnContext,
    ) -> Parsed;
}

/// All that a turn's syntax depends on besides the turn.
#[derive(Clone, Copy, Default)]
pub(crate) struct TurnContext<'a> {
    tools: &'a [Value],
    follows_result: bool,
}

impl<'a> TurnContext<'a> {
    pub(crate) fn after(messages: &[Message], tools: &'a [Value]) -> Self {
        Self { tools, follows_result: matches!(messages.last(), Some(Message::Tool(_))) }
    }
}

/// The name of a result that answers no call, or one whose name cannot be read.
const UNKNOWN_TOOL: &str = "unknown";

/// The system prompt, if the messages start with one, and the others.
fn split_system(messages: &[Message]) -> (Option<&str>, &[Message]) {
    match messages {
        [Message::System(system), rest @ ..] => (Some(system), rest),
        _ => (None, messages),
    }
}
