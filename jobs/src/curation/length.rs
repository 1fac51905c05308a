//! Shortens a trace that is too long. A trace is always cut at the end of an assistant's turn.

use arc_data::traces::{Conversation, MAX_TEXT_BYTES, Message, python_json};
use arc_masking::{Role, Tokens};

/// About the number of bytes that a chat format puts around each message.
const MESSAGE_OVERHEAD_BYTES: usize = 32;

/// Cuts a trace after its last turn within [`MAX_TEXT_BYTES`], so that a huge record is never
/// tokenised whole. Returns whether the trace had to be cut.
pub(super) fn cut_to_byte_limit(conversation: &mut Conversation) -> bool {
    let mut bytes = python_json(&conversation.tools).len();
    let mut fitting_turns = 0;
    for message in &conversation.messages {
        let text_bytes = match message {
            Message::System(text) | Message::User(text) => text.len(),
            Message::Tool(result) => result.content.len(),
            Message::Assistant(turn) => turn.bytes(),
        };
        bytes += text_bytes + MESSAGE_OVERHEAD_BYTES;
        if bytes > MAX_TEXT_BYTES {
            keep_turns(conversation, fitting_turns);
            return true;
        }
        fitting_turns += usize::from(matches!(message, Message::Assistant(_)));
    }
    false
}

/// Removes every message that follows the first `turns` turns of the assistant.
pub(super) fn keep_turns(conversation: &mut Conversation, turns: usize) {
    let mut kept_turns = 0;
    let mut kept_messages = 0;
    for message in &conversation.messages {
        if kept_turns == turns {
            break;
        }
        kept_messages += 1;
        kept_turns += usize::from(matches!(message, Message::Assistant(_)));
    }
    conversation.messages.truncate(kept_messages);
}

/// For each trained turn, the number of tokens up to and including its stop token.
pub(super) fn turn_ends(tokens: &Tokens) -> Vec<usize> {
    let stops = tokens.spans().filter(|(role, _)| *role == Role::Stop);
    stops.map(|(_, span)| span.end).collect()
}

/// Whether a whole segment has at most `max_tokens`. The newline that some formats put after the last
/// turn is not part of a sample, and does not count.
pub(super) fn segment_fits(tokens: &Tokens, max_tokens: usize) -> bool {
    let trailing_newline = usize::from(tokens.roles().last() != Some(&Role::Stop));
    tokens.len() <= max_tokens + trailing_newline
}
