//! The [`Env`] of a programming request that is no puzzle: the Python tool, and a review.

use anyhow::Result;
use arc_data::traces::{Conversation, Message, ToolCall, ToolResult};
use arc_rollout::{Ending, Env, Outcome, Segment};

use super::tools::Tools;
use super::wording::{last_turn, rejected};
use crate::harness::{Answer, Harness};

/// Says what is wrong with a final answer, if it is not to be accepted.
pub type Review<'a> = &'a dyn Fn(&str) -> Result<Option<String>>;

pub(super) struct Assignment<'a> {
    pub(super) request: String,
    pub(super) tools: Tools<'a>,
    pub(super) review: Review<'a>,
}

impl Env for Assignment<'_> {
    fn reset(&mut self) -> Result<Conversation> {
        let messages = vec![Message::User(self.request.clone())];
        Ok(Conversation {
            messages,
            tools: Harness::default().built_in_tools(),
            ..Conversation::default()
        })
    }

    fn call(&mut self, call: &ToolCall) -> Result<ToolResult> {
        self.tools.call(call)
    }

    fn reply(&mut self, answer: &str) -> Result<Option<String>> {
        Ok((self.review)(answer)?.map(rejected))
    }

    fn last_turn(&self, limit: Ending) -> String {
        last_turn(Answer::Program.name(), limit)
    }

    fn finish(self: Box<Self>, _: &[Segment], _: Ending) -> Result<Outcome> {
        Ok(Outcome::default())
    }
}
