//! The [`Env`] of a programming request that is not a puzzle, such as writing a puzzle generator.
//!
//! The model has the `python` tool, and a review can send its answer back. There is no reward.

use anyhow::Result;
use arc_data::traces::{Conversation, Message, ToolCall, ToolResult};
use arc_rollout::{Ending, Env, Outcome, Segment};

use super::tools::Tools;
use super::wording::{demand_for_answer, rejection_message};
use crate::harness::{Answer, Harness};

/// Checks a final answer. It returns what is wrong with the answer, or `None` to accept it.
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
        let fault = (self.review)(answer)?;
        Ok(fault.map(rejection_message))
    }

    fn last_turn(&self, limit: Ending) -> String {
        demand_for_answer(Answer::Program, limit)
    }

    fn finish(self: Box<Self>, _: &[Segment], _: Ending) -> Result<Outcome> {
        Ok(Outcome::default())
    }
}
