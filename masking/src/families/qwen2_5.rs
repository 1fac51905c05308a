//! Qwen2.5: Qwen3's calls, with a default system prompt. Its models do not think, so a turn has a
//! thinking block only if it has thinking to keep.

use arc_data::traces::{Message, Turn};
use serde_json::Value;

use super::qwen3::{self, Qwen3};
use super::{Syntax, TurnContext, chatml, split_system};
use crate::family::ChatFamily;
use crate::jinja::assignment;
use crate::parse::{Parsed, ThinkingStart};
use crate::tokens::Role;
use crate::vocabulary::{Builder, Vocabulary};

const INSTRUCT_SYSTEM: &str =
    "You are Qwen, created by Alibaba Cloud. You are a helpful assistant.";

pub(crate) struct Qwen2_5 {
    /// Differs between the base and the instruct models. Empty for none.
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

    fn markers(&self) -> &'static [&'static str] {
        chatml::MARKERS
    }

    fn stops(&self) -> &'static [&'static str] {
        &[chatml::IM_END]
    }

    fn template(&self) -> String {
        assignment("default_system", &self.default_system)
            + include_str!("../../templates/qwen2_5.jinja")
    }

    fn preamble<'a>(
        &self,
        text: &mut Builder,
        messages: &'a [Message],
        tools: &[Value],
    ) -> &'a [Message] {
        let (system, rest) = split_system(messages);
        let default = Some(self.default_system.as_str()).filter(|default| !default.is_empty());
        qwen3::write_system(text, system.or(default), tools);
        rest
    }

    fn context(&self, text: &mut Builder, last_turn: &[u32], messages: &[Message]) {
        Qwen3.context(text, last_turn, messages);
    }

    fn header(&self, text: &mut Builder, context: TurnContext) {
        Qwen3.header(text, context);
    }

    fn turn(&self, text: &mut Builder, turn: &Turn, _: TurnContext) {
        if !turn.reasoning.is_empty() {
            chatml::write_thinking(text, &turn.reasoning);
        }
        text.text(&turn.content, Role::Answer);
        qwen3::write_calls_and_stop(text, turn);
    }

    fn parse(
        &self,
        vocabulary: &Vocabulary,
        ids: &[u32],
        _: Option<u32>,
        _: TurnContext,
    ) -> Parsed {
        qwen3::read_turn(vocabulary, ids, ThinkingStart::OpeningTag)
    }
}
