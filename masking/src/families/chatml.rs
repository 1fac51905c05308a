//! The parts of ChatML that the Qwen families share. A message is written as
//! `<|im_start|>ROLE\nCONTENT<|im_end|>\n`.

use arc_data::traces::Message;

use crate::builder::TokenBuilder;
use crate::parse::Block;
use crate::tokens::Role;

const IM_START: &str = "<|im_start|>";
pub(super) const IM_END: &str = "<|im_end|>";
pub(super) const REQUIRED_TAGS: &[&str] = &[IM_START, IM_END];

pub(super) const THINK: Block = Block { open: "<think>", close: "</think>" };
pub(super) const TOOL_CALL: Block = Block { open: "<tool_call>", close: "</tool_call>" };
/// The tags that are looked for in a sampled turn.
pub(super) const TAGS: &[&str] = &[THINK.open, THINK.close, TOOL_CALL.open, TOOL_CALL.close];

/// Writes system, user and tool messages. `normalise` is what the family's template does to the
/// content of each message, such as trimming it.
pub(super) fn write_context(
    out: &mut TokenBuilder,
    last_turn: &[u32],
    messages: &[Message],
    normalise: fn(&str) -> &str,
) {
    // A turn ends at its stop token, so the newline after that token is context.
    if !last_turn.is_empty() {
        out.text("\n", Role::Frame);
    }

    // Consecutive tool results share one user message. Any other message is a group by itself.
    for group in messages.chunk_by(|a, b| matches!((a, b), (Message::Tool(_), Message::Tool(_)))) {
        let header = match &group[0] {
            Message::System(_) => "system\n",
            Message::User(_) => "user\n",
            Message::Tool(_) => "user",
            Message::Assistant(_) => unreachable!("context holds no assistant turn"),
        };
        open_message(out, header);
        for message in group {
            match message {
                Message::System(system) => out.text(normalise(system), Role::System),
                Message::User(user) => out.text(normalise(user), Role::User),
                Message::Tool(result) => out
                    .markup("\n<tool_response>\n", Role::Frame)
                    .text(normalise(&result.content), Role::ToolResult)
                    .markup("\n</tool_response>", Role::Frame),
                Message::Assistant(_) => unreachable!("context holds no assistant turn"),
            };
        }
        close_message(out);
    }
}

pub(super) fn write_thinking(out: &mut TokenBuilder, reasoning: &str) {
    out.markup("<think>\n", Role::Thinking)
        .text(reasoning.trim_matches('\n'), Role::Thinking)
        .markup("\n</think>\n\n", Role::Thinking);
}

/// Starts a message. `header` is the author's name, with the newline after it if there is one.
pub(super) fn open_message<'a, 'b>(
    out: &'a mut TokenBuilder<'b>,
    header: &str,
) -> &'a mut TokenBuilder<'b> {
    out.tag(IM_START, Role::Frame).text(header, Role::Frame)
}

pub(super) fn close_message(out: &mut TokenBuilder) {
    out.tag(IM_END, Role::Frame).text("\n", Role::Frame);
}
