use anyhow::Result;
use arc_data::traces::{Conversation, GIVEN_TURNS, Message, ToolResult};
use arc_masking::{ChatFormat, Tokens};
use serde_json::Value;

use crate::wording::wording;

/// One context of an episode, as text and as the student's tokens. Both only grow at their end.
#[derive(Clone, Debug, Default)]
pub struct Segment {
    /// For tools, teachers and people.
    pub conversation: Conversation,
    /// What a sampler continues, and what is trained.
    pub tokens: Tokens,
    /// The sampler's log-probability of each sampled token, in order.
    pub sampler_logprobs: Vec<f32>,
    /// Whether the budget has demanded the answer.
    pub is_forced: bool,
}

impl Segment {
    /// A user's request, up to where the assistant first writes.
    pub fn new(request: String, tools: Vec<Value>, format: &ChatFormat) -> Result<Self> {
        let messages = vec![Message::User(request)];
        Self::open(Conversation { messages, tools, ..Conversation::default() }, format)
    }

    /// The same for any opening messages.
    pub fn open(mut conversation: Conversation, format: &ChatFormat) -> Result<Self> {
        if let given @ 1.. = conversation.turns().count() {
            conversation.metadata.insert(GIVEN_TURNS.to_owned(), given.into());
        }
        let tokens = format.prompt(&conversation.messages, &conversation.tools)?;
        Ok(Self { conversation, tokens, ..Self::default() })
    }

    /// The ids from the first that the model wrote.
    pub fn completion_ids(&self) -> &[u32] {
        &self.tokens.ids()[self.tokens.trained().take_while(|trained| !trained).count()..]
    }

    /// Whether its last message demands a summary, for an agent that does not read.
    pub fn wants_summary(&self) -> bool {
        matches!(self.conversation.messages.last(),
            Some(Message::User(text) | Message::Tool(ToolResult { content: text, .. }))
                if text.ends_with(wording("summarise")))
    }
}
