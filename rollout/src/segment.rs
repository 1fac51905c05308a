use anyhow::Result;
use arc_masking::{ChatFormat, Tokens};
use arc_traces::{Conversation, Message};
use serde_json::Value;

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
    pub fn open(conversation: Conversation, format: &ChatFormat) -> Result<Self> {
        let tokens = format.prompt(&conversation.messages, &conversation.tools)?;
        Ok(Self { conversation, tokens, ..Self::default() })
    }
}
