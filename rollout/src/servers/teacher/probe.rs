//! Checks whether an endpoint really interleaves thinking and tool calls.
//!
//! Many endpoints silently drop the earlier reasoning that a request sends back. The loss shows in
//! the number of input tokens that the endpoint reports.

use std::collections::BTreeMap;

use anyhow::Result;
use arc_data::traces::{Conversation, Message, ToolCall, ToolResult, Turn};
use serde_json::Value;

use super::client::{Teacher, TeacherTurn};
use super::history::History;
use crate::retry::is_final;

const PROMPT: &str = include_str!("../../../prompts/probe.md");
/// The tool call that stands in if the teacher makes no call, and the result of any call.
const STAND_IN_CODE: &str = "largest_prime_below(7919 * 13)";
const TOOL_RESULT: &str = "102931";
/// The index of the teacher's first turn among the messages.
const FIRST_TURN: usize = 1;
const TURN_TOKENS: usize = 1600;
/// The token limit of a request whose reply is not read.
const UNREAD_TURN_TOKENS: usize = 13;
/// How many words are added to the earlier reasoning. Each word is at least one token.
const EXTRA_WORDS: u64 = 200;

impl Teacher<'_> {
    /// Plays two turns in up to four requests, and returns what is wrong with the endpoint.
    /// `tools` are the schemas of the tools to offer, which must include `python`.
    pub fn probe(&self, tools: Vec<Value>) -> Result<Vec<String>> {
        let mut faults = Vec::new();
        let mut native_replies = BTreeMap::new();
        let messages = vec![Message::User(PROMPT.trim().to_owned())];
        let mut conversation = Conversation { messages, tools, ..Conversation::default() };

        // The first turn should think, and then call the tool.
        let TeacherTurn { turn: mut first_turn, native, .. } =
            self.probe_turn(&conversation, &native_replies, TURN_TOKENS)?;
        if first_turn.reasoning.trim().is_empty() {
            faults.push("it shows no thinking".to_owned());
        }
        if first_turn.calls.is_empty() {
            faults.push("it did not call the tool when it was told to".to_owned());
            first_turn.calls.push(stand_in_call());
            first_turn.content.clear();
        } else {
            native_replies.insert(FIRST_TURN, native.reply);
        }

        // The second turn should think again, after the tool's result.
        let result = Message::Tool(ToolResult { content: TOOL_RESULT.to_owned(), is_error: false });
        conversation.messages.push(Message::Assistant(first_turn.clone()));
        conversation.messages.extend(vec![result; first_turn.calls.len()]);
        if faults.is_empty() {
            let second_turn = self.probe_turn(&conversation, &native_replies, TURN_TOKENS)?.turn;
            if second_turn.reasoning.trim().is_empty() {
                faults.push("it does not think after a tool's result".to_owned());
            }
        }

        match self.counts_earlier_reasoning(conversation, &first_turn) {
            Ok(true) => {}
            Ok(false) => faults.push("it drops the earlier reasoning that it is sent".to_owned()),
            Err(error) if is_final(&error) => return Err(error),
            Err(error) => faults.push(format!("it refuses earlier reasoning as text ({error})")),
        }
        Ok(faults)
    }

    /// Whether the endpoint reports more input tokens when the first turn has longer reasoning.
    fn counts_earlier_reasoning(
        &self,
        mut conversation: Conversation,
        first_turn: &Turn,
    ) -> Result<bool> {
        let mut input_tokens = |extra_words: u64| -> Result<u64> {
            let reasoning = format!("Let me check. {}", "prime ".repeat(extra_words as usize));
            let turn = Turn { reasoning, ..first_turn.clone() };
            conversation.messages[FIRST_TURN] = Message::Assistant(turn);

            let reply = self.probe_turn(&conversation, &BTreeMap::new(), UNREAD_TURN_TOKENS)?;
            Ok(reply.usage.input_tokens)
        };

        let short = input_tokens(0)?;
        let long = input_tokens(EXTRA_WORDS)?;
        Ok(long.saturating_sub(short) >= EXTRA_WORDS / 2)
    }

    fn probe_turn(
        &self,
        conversation: &Conversation,
        native_replies: &BTreeMap<usize, Value>,
        max_tokens: usize,
    ) -> Result<TeacherTurn> {
        let history =
            History { conversation, native_replies, prompt_images: &[], board_image: None };
        self.next_turn(history, max_tokens, None)
    }
}

fn stand_in_call() -> ToolCall {
    let arguments = [("code".to_owned(), STAND_IN_CODE.into())].into_iter().collect();
    ToolCall { name: "python".to_owned(), arguments }
}
