//! Qwen2.5's format: ChatML with Qwen3's tool calls and a default system prompt. These models do
//! not think, so a turn gets a thinking block only if it has reasoning.

use arc_data::traces::{Message, Turn};
use serde_json::Value;

use super::qwen3::{self, Qwen3};
use super::{Syntax, TurnContext, chatml, split_system};
use crate::builder::TokenBuilder;
use crate::family::ChatFamily;
use crate::jinja::assignment;
use crate::parse::{Parsed, ThinkingStart};
use crate::tokens::Role;
use crate::vocabulary::Vocabulary;

/// The default system prompt of the instruct models.
const INSTRUCT_SYSTEM: &str =
    "You are Qwen, created by Alibaba Cloud. You are a helpful assistant.";

pub(crate) struct Qwen2_5 {
    /// The system prompt of a conversation that has none. It differs between the base and the
    /// instruct models, and is empty if the template adds no system prompt.
    default_system: String,
}

impl Qwen2_5 {
    pub(crate) fn new(default_system: Option<&str>) -> Self {
        Self { default_system: default_system.unwrap_or(INSTRUCT_SYSTEM).to_owned() }
    }
}

impl Syntax for Qwen2_5 {
    fn family(&self) -> ChatFamily {
        ChatFamily::Qwen2_5
    }

    fn required_tags(&self) -> &'static [&'static str] {
        chatml::REQUIRED_TAGS
    }

    fn stop_tags(&self) -> &'static [&'static str] {
        &[chatml::IM_END]
    }

    fn template(&self) -> String {
        assignment("default_system", &self.default_system)
            + include_str!("../../templates/qwen2_5.jinja")
    }

    fn write_preamble<'a>(
        &self,
        out: &mut TokenBuilder,
        messages: &'a [Message],
        tools: &[Value],
    ) -> &'a [Message] {
        let (system, rest) = split_system(messages);
        let default = Some(self.default_system.as_str()).filter(|default| !default.is_empty());
        qwen3::write_system(out, system.or(default), tools);
        rest
    }

    fn write_context(&self, out: &mut TokenBuilder, last_turn: &[u32], messages: &[Message]) {
        Qwen3.write_context(out, last_turn, messages);
    }

    fn write_header(&self, out: &mut TokenBuilder, context: TurnContext) {
        Qwen3.write_header(out, context);
    }

    fn write_turn(&self, out: &mut TokenBuilder, turn: &Turn, _context: TurnContext) {
        if !turn.reasoning.is_empty() {
            chatml::write_thinking(out, &turn.reasoning);
        }
        out.text(&turn.content, Role::Answer);
        qwen3::write_calls_and_stop(out, turn);
    }

    fn parse_turn(
        &self,
        vocabulary: &Vocabulary,
        ids: &[u32],
        _stop_id: Option<u32>,
        _context: TurnContext,
    ) -> Parsed {
        qwen3::parse_turn(vocabulary, ids, ThinkingStart::OpeningTag)
    }
}
