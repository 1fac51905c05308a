use anyhow::Result;
use arc_masking::{ChatFormat, Tokens};
use arc_traces::{Conversation, Message, Turn};
use serde_json::Value;

use crate::batch::Game;

/// An episode so far, as text and as the student's tokens. Both only ever grow at their end.
#[derive(Clone, Debug, Default)]
pub struct Segment {
    /// For tools, teachers and people.
    pub conversation: Conversation,
    /// The record: what a sampler continues, and what is trained.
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
        let tokens = format.prompt(&messages, &tools)?;
        let conversation = Conversation { messages, tools, ..Conversation::default() };
        Ok(Self { conversation, tokens, ..Self::default() })
    }
}

/// Something that writes turns: a model being sampled, or a teacher.
pub trait Policy: Sync {
    /// How many episodes it can play at once.
    fn concurrency(&self) -> usize;

    /// Starts an episode. It is given no answers.
    fn begin<'a>(&'a self, game: &Game<'a>) -> Result<Box<dyn Agent + 'a>>;
}

/// A policy within one episode.
pub trait Agent {
    /// The next turn, in at most `max_tokens` tokens. An `Err` is a failure of ours.
    fn reply(&mut self, transcript: &Segment, max_tokens: usize) -> Result<Reply>;
}

/// One turn.
#[derive(Clone, Debug)]
pub enum Reply {
    /// In the student's vocabulary. If the stop token is not the last, the turn was cut off.
    Sampled {
        /// Kept exactly as they are.
        ids: Vec<u32>,
        /// The sampler's log-probability of each.
        logprobs: Vec<f32>,
    },
    /// As text. It is rendered, and so counted, in the student's tokens.
    Written {
        /// What was said.
        turn: Turn,
        /// Whether the writer ran into its limit.
        was_cut: bool,
    },
}
