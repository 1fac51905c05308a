//! An episode's budget of tokens and tool calls, and how the environment's replies are fitted into it.

use anyhow::Result;
use arc_data::traces::{Message, ToolResult};
use arc_masking::{ChatFormat, Tokens};
use arc_sandbox::excerpt;

use crate::segment::Segment;

/// Replies are not shortened further once they are this short. The note that says what was left out
/// would be longer than the text that it replaces.
const MIN_REPLY_BYTES: usize = 24;

/// The size of an episode, in the student's tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budget {
    /// The length of the whole context, prompt and tool results included.
    pub max_tokens: usize,
    /// The tokens that are reserved for the answer. Tool results are shortened to keep them free.
    pub answer_tokens: usize,
    /// The number of tool calls after which the model is told to answer.
    pub max_calls: Option<usize>,
}

impl Budget {
    /// Whether a prompt of this length leaves room for an answer.
    pub fn admits(&self, prompt_tokens: usize) -> bool {
        prompt_tokens + self.answer_tokens <= self.max_tokens
    }

    /// Appends the environment's replies to `segment`, or returns `false` if they cannot fit.
    ///
    /// The segment becomes forced if it `is_out_of_calls`, or if the replies leave no room for both
    /// another turn and an answer. In a forced segment the replies end with `demand`, and are
    /// shortened to leave room for the answer.
    pub(crate) fn append_replies(
        &self,
        format: &ChatFormat,
        segment: &mut Segment,
        replies: &[Message],
        demand: &str,
        is_out_of_calls: bool,
    ) -> Result<bool> {
        let room = self.max_tokens - segment.tokens.len();
        let mut rendered = RenderedReplies::new(format, segment, replies.to_vec())?;

        let is_out_of_tokens = rendered.tokens.len() + 2 * self.answer_tokens > room;
        segment.is_forced |= is_out_of_calls || is_out_of_tokens;
        if segment.is_forced {
            let texts = rendered.messages.iter_mut().filter_map(reply_text);
            let mut max_bytes = texts.map(|text| text.len()).max().unwrap_or(0);
            loop {
                let shortened = shorten_and_demand(replies, max_bytes, demand);
                rendered = RenderedReplies::new(format, segment, shortened)?;
                let leaves_room = rendered.tokens.len() + self.answer_tokens <= room;
                if leaves_room || max_bytes <= MIN_REPLY_BYTES {
                    break;
                }
                max_bytes = max_bytes * 3 / 4;
            }
        }

        if rendered.tokens.len() >= room {
            return Ok(false);
        }
        segment.tokens.append(rendered.tokens);
        segment.conversation.messages.extend(rendered.messages);
        Ok(true)
    }
}

/// The replies to one turn, with the tokens that they would add to a segment.
struct RenderedReplies {
    messages: Vec<Message>,
    tokens: Tokens,
}

impl RenderedReplies {
    fn new(format: &ChatFormat, segment: &Segment, messages: Vec<Message>) -> Result<Self> {
        let tokens = format.replies(&segment.tokens, &messages)?;
        Ok(Self { messages, tokens })
    }
}

/// A copy of `replies` in which each is cut to `max_bytes`, and the last ends with `demand`.
fn shorten_and_demand(replies: &[Message], max_bytes: usize, demand: &str) -> Vec<Message> {
    let mut messages = replies.to_vec();
    for text in messages.iter_mut().filter_map(reply_text) {
        *text = excerpt(text, max_bytes);
    }
    if let Some(last_text) = messages.iter_mut().rev().find_map(reply_text) {
        last_text.extend(["\n\n", demand]);
    }
    messages
}

fn reply_text(message: &mut Message) -> Option<&mut String> {
    match message {
        Message::User(text) | Message::Tool(ToolResult { content: text, .. }) => Some(text),
        _ => None,
    }
}
