//! A segment: the part of an episode that is played in one context window.
//!
//! Most episodes have one segment. A summary, or a change of persona, starts another.

use anyhow::Result;
use arc_data::traces::{Conversation, GIVEN_TURNS, Message, ToolResult};
use arc_masking::{ChatFormat, Role, Tokens};
use serde_json::Value;

use crate::wording::wording;

/// One context of an episode, as text and as the student's tokens. Both are only ever appended to.
#[derive(Clone, Debug, Default)]
pub struct Segment {
    /// The text, which tools, teachers and people read.
    pub conversation: Conversation,
    /// The tokens that the sampler continues, and that the trainer trains on.
    pub tokens: Tokens,
    /// The sampler's log-probability of each sampled token, in order.
    pub sampler_logprobs: Vec<f32>,
    /// Whether the model has been told to answer, because its budget is running out.
    pub is_forced: bool,
}

impl Segment {
    /// A segment that holds one message of the user, and is ready for the assistant's first turn.
    pub fn new(request: String, tools: Vec<Value>, format: &ChatFormat) -> Result<Self> {
        let messages = vec![Message::User(request)];
        Self::open(Conversation { messages, tools, ..Conversation::default() }, format)
    }

    /// A segment whose prompt is all of `conversation`. Assistant turns in the prompt, such as
    /// few-shot examples, are counted in the metadata so that they are not trained on.
    pub fn open(mut conversation: Conversation, format: &ChatFormat) -> Result<Self> {
        let given_turns = conversation.turns().count();
        if given_turns > 0 {
            conversation.metadata.insert(GIVEN_TURNS.to_owned(), given_turns.into());
        }

        let tokens = format.prompt(&conversation.messages, &conversation.tools)?;
        Ok(Self { conversation, tokens, ..Self::default() })
    }

    /// The token ids after the prompt, tool results and any hint included.
    pub fn completion_ids(&self) -> &[u32] {
        let prompt_length =
            self.tokens.roles().iter().take_while(|role| !role.is_completion()).count();
        &self.tokens.ids()[prompt_length..]
    }

    /// The number of tokens that a hint has given.
    pub fn hint_tokens(&self) -> usize {
        self.tokens.roles().iter().filter(|role| **role == Role::Hint).count()
    }

    /// Whether the last message asks for a summary. A scripted agent, which cannot read, checks this.
    pub fn wants_summary(&self) -> bool {
        match self.conversation.messages.last() {
            Some(Message::User(text) | Message::Tool(ToolResult { content: text, .. })) => {
                text.ends_with(wording("summarise"))
            }
            _ => false,
        }
    }
}
