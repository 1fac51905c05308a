//! Whether an endpoint really interleaves thinking and tool calls. Many drop the reasoning that
//! they are sent back, and say nothing. That shows in how many tokens they count as read.

use std::collections::BTreeMap;

use anyhow::Result;
use arc_data::traces::{Conversation, Message, ToolCall, ToolResult, Turn};
use serde_json::Value;

use super::client::Teacher;
use super::requests::History;
use crate::{Cancelled, FatalError};

const REQUEST: &str = include_str!("../../../prompts/probe.md");
const ROOM: usize = 1600;
/// Each is at least a token.
const EXTRA_WORDS: u64 = 200;

impl Teacher<'_> {
    /// Plays two turns, and returns what is wrong with the endpoint. It takes four requests.
    /// `tools` are the schemas to offer, among which is that of `python`.
    pub fn probe(&self, tools: Vec<Value>) -> Result<Vec<String>> {
        let mut faults = Vec::new();
        let mut natives = BTreeMap::new();
        let messages = vec![Message::User(REQUEST.trim().to_owned())];
        let mut conversation = Conversation { messages, tools, ..Conversation::default() };
        let request = |conversation: &Conversation, natives: &BTreeMap<_, _>, room| {
            self.turn(History { conversation, natives, images: &[], board: None }, room, None)
        };

        let (mut first, native, _) = request(&conversation, &natives, ROOM)?;
        if first.reasoning.trim().is_empty() {
            faults.push("it shows no thinking".to_owned());
        }
        if first.calls.is_empty() {
            faults.push("it did not call the tool when it was told to".to_owned());
            let arguments = [("code".to_owned(), "largest_prime_below(7919 * 13)".into())];
            let call =
                ToolCall { name: "python".to_owned(), arguments: arguments.into_iter().collect() };
            first = Turn { calls: vec![call], content: String::new(), ..first };
        } else {
            natives.insert(1, native.reply);
        }
        let result = Message::Tool(ToolResult { content: "102931".to_owned(), is_error: false });
        conversation.messages.push(Message::Assistant(first.clone()));
        conversation.messages.extend(vec![result; first.calls.len()]);
        if faults.is_empty()
            && request(&conversation, &natives, ROOM)?.0.reasoning.trim().is_empty()
        {
            faults.push("it does not think after a tool's result".to_owned());
        }

        let mut tokens_read = |words: u64| {
            let reasoning = "Let me check. ".to_owned() + &"prime ".repeat(words as usize);
            conversation.messages[1] = Message::Assistant(Turn { reasoning, ..first.clone() });
            request(&conversation, &BTreeMap::new(), 13).map(|(.., usage)| usage.input_tokens)
        };
        match tokens_read(0).and_then(|short| Ok(tokens_read(EXTRA_WORDS)?.saturating_sub(short))) {
            Ok(more) if more >= EXTRA_WORDS / 2 => {}
            Ok(_) => faults.push("it drops the earlier reasoning that it is sent".to_owned()),
            Err(error) if error.is::<FatalError>() || error.is::<Cancelled>() => return Err(error),
            Err(error) => faults.push(format!("it refuses earlier reasoning as text ({error})")),
        }
        Ok(faults)
    }
}
