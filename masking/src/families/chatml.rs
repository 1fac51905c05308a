//! ChatML's messages, which the Qwen families share.

use arc_data::traces::Message;

use crate::parse::Block;
use crate::tokens::Role;
use crate::vocabulary::Builder;

const IM_START: &str = "<|im_start|>";
pub(super) const IM_END: &str = "<|im_end|>";
pub(super) const MARKERS: &[&str] = &[IM_START, IM_END];

pub(super) const THINK: Block = ["<think>", "</think>"];
pub(super) const TOOL_CALL: Block = ["<tool_call>", "</tool_call>"];
pub(super) const TAGS: &[&str] = &[THINK[0], THINK[1], TOOL_CALL[0], TOOL_CALL[1]];

/// `tidy` is what the family's template does to the text of each message.
pub(super) fn write_context(
    text: &mut Builder,
    last_turn: &[u32],
    messages: &[Message],
    tidy: fn(&str) -> &str,
) {
    if !last_turn.is_empty() {
        text.text("\n", Role::Frame);
    }
    // Results that follow each other share one user message.
    for group in messages.chunk_by(|a, b| matches!((a, b), (Message::Tool(_), Message::Tool(_)))) {
        match &group[0] {
            Message::System(system) => open(text, "system\n").text(tidy(system), Role::System),
            Message::User(user) => open(text, "user\n").text(tidy(user), Role::User),
            Message::Tool(_) => open(text, "user"),
            Message::Assistant(_) => unreachable!("turns are split off before"),
        };
        for message in group {
            if let Message::Tool(result) = message {
                text.markup("\n<tool_response>\n", Role::Frame)
                    .text(tidy(&result.content), Role::ToolResult)
                    .markup("\n</tool_response>", Role::Frame);
            }
        }
        close(text);
    }
}

pub(super) fn write_thinking(text: &mut Builder, reasoning: &str) {
    text.markup("<think>\n", Role::Thinking)
        .text(reasoning.trim_matches('\n'), Role::Thinking)
        .markup("\n</think>\n\n", Role::Thinking);
}

pub(super) fn open<'a, 'b>(text: &'a mut Builder<'b>, header: &str) -> &'a mut Builder<'b> {
    text.tag(IM_START, Role::Frame).text(header, Role::Frame)
}

pub(super) fn close(text: &mut Builder) {
    text.tag(IM_END, Role::Frame).text("\n", Role::Frame);
}
