use anyhow::Result;
use arc_data::traces::{Message, ToolResult};
use arc_masking::ChatFormat;
use arc_sandbox::excerpt;

use crate::segment::Segment;

/// The size of an episode, in the student's tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budget {
    /// The whole episode, prompt and tool results included.
    pub max_tokens: usize,
    /// What is kept free for the answer. Tool results give way to it.
    pub answer_tokens: usize,
    /// After so many tool calls the answer is asked for.
    pub max_calls: Option<usize>,
}

impl Budget {
    /// Whether a prompt of this length leaves room for an answer.
    pub fn admits(&self, prompt_tokens: usize) -> bool {
        prompt_tokens + self.answer_tokens <= self.max_tokens
    }

    /// Adds the replies to a turn. If the answer `is_due`, or there would be no room for another
    /// turn and an answer after it, the last reply ends with `demand`, and all are cut to leave
    /// the answer room. Returns whether they fit at all.
    pub(crate) fn append(
        &self,
        format: &ChatFormat,
        segment: &mut Segment,
        replies: &[Message],
        demand: &str,
        is_due: bool,
    ) -> Result<bool> {
        let room = self.max_tokens - segment.tokens.len();
        let (mut messages, mut tokens) =
            (replies.to_vec(), format.replies(&segment.tokens, replies)?);
        segment.is_forced |= is_due || tokens.len() + 2 * self.answer_tokens > room;
        if segment.is_forced {
            let mut bytes = texts(&mut messages).map(|text| text.len()).max().unwrap_or(0);
            loop {
                messages = replies.to_vec();
                texts(&mut messages).for_each(|text| *text = excerpt(text, bytes));
                if let Some(last) = texts(&mut messages).last() {
                    last.extend(["\n\n", demand]);
                }
                tokens = format.replies(&segment.tokens, &messages)?;
                // Below this, the note of what was left out is longer than what it replaces.
                if tokens.len() + self.answer_tokens <= room || bytes <= 24 {
                    break;
                }
                bytes = bytes * 3 / 4;
            }
        }
        let fits = tokens.len() < room;
        if fits {
            segment.tokens.append(tokens);
            segment.conversation.messages.extend(messages);
        }
        Ok(fits)
    }
}

fn texts(messages: &mut [Message]) -> impl Iterator<Item = &mut String> {
    messages.iter_mut().filter_map(|message| match message {
        Message::User(text) | Message::Tool(ToolResult { content: text, .. }) => Some(text),
        _ => None,
    })
}
