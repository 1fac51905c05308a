//! The [`Syntax`] trait, and its implementation for each family of models.
//!
//! Each family also has a Jinja template in `templates/`, which must write the same text.

mod chatml;
mod gemma4;
mod gemma4_arguments;
mod gemma4_notation;
mod harmony;
mod harmony_tools;
mod llama3;
mod qwen2_5;
mod qwen3;
mod qwen3_5;

use arc_data::traces::{Message, Turn};
use serde_json::Value;

use crate::builder::TokenBuilder;
use crate::family::ChatFamily;
use crate::parse::Parsed;
use crate::vocabulary::Vocabulary;

pub(crate) use gemma4::Gemma4;
pub(crate) use harmony::Harmony;
pub(crate) use llama3::Llama3;
pub(crate) use qwen2_5::Qwen2_5;
pub use qwen3::CHAT_TEMPLATE;
pub(crate) use qwen3::Qwen3;
pub(crate) use qwen3_5::Qwen3_5;

/// How a family writes and parses conversations. A conversation is written as the preamble, and
/// then as context, header and turn for each assistant turn.
pub(crate) trait Syntax: Send + Sync {
    fn family(&self) -> ChatFamily;

    /// The tags that a vocabulary must have tokens for. Other tags may be written as text.
    fn required_tags(&self) -> &'static [&'static str];

    /// The tags that end a turn. The first is the usual one, and must be a required tag.
    fn stop_tags(&self) -> &'static [&'static str];

    /// The source of a Jinja template that writes the same text.
    fn template(&self) -> String;

    /// Writes the system message and the tool schemas. Returns the messages still to be written.
    fn write_preamble<'a>(
        &self,
        out: &mut TokenBuilder,
        messages: &'a [Message],
        tools: &[Value],
    ) -> &'a [Message];

    /// Writes system, user and tool messages. `last_turn` holds the ids of the preceding turn with
    /// its stop token, and is empty at the start of a conversation.
    fn write_context(&self, out: &mut TokenBuilder, last_turn: &[u32], messages: &[Message]);

    /// Writes the generation prompt of a turn. The header is never empty and never trained, so the
    /// trained tokens of two turns never touch.
    fn write_header(&self, out: &mut TokenBuilder, context: TurnContext);

    /// Writes an assistant turn. Its last token, and no other, has the role `Stop`.
    fn write_turn(&self, out: &mut TokenBuilder, turn: &Turn, context: TurnContext);

    /// Parses a sampled turn. `ids` excludes the stop token, and `stop_id` is `None` if the turn
    /// was truncated.
    fn parse_turn(
        &self,
        vocabulary: &Vocabulary,
        ids: &[u32],
        stop_id: Option<u32>,
        context: TurnContext,
    ) -> Parsed;
}

/// What the syntax of a turn depends on, besides the turn itself.
#[derive(Clone, Copy, Default)]
pub(crate) struct TurnContext<'a> {
    tools: &'a [Value],
    follows_tool_result: bool,
}

impl<'a> TurnContext<'a> {
    /// The context of the turn that follows `messages`.
    pub(crate) fn after(messages: &[Message], tools: &'a [Value]) -> Self {
        Self { tools, follows_tool_result: matches!(messages.last(), Some(Message::Tool(_))) }
    }
}

/// The tool name on a result that answers no call, or a call whose name cannot be parsed.
const UNKNOWN_TOOL: &str = "unknown";

/// The system prompt, if the messages start with one, and the remaining messages.
fn split_system(messages: &[Message]) -> (Option<&str>, &[Message]) {
    match messages {
        [Message::System(system), rest @ ..] => (Some(system), rest),
        _ => (None, messages),
    }
}
