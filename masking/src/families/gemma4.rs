//! Gemma 4, with thinking turned on. Results stand inside the model's own message: a turn with
//! calls stops at the token that opens the first result, and the next turn goes on after the last.

use arc_data::traces::{Message, ToolCall, Turn};
use serde_json::Value;

use super::gemma4_notation::{Notation, QUOTE, read_arguments};
use super::{Syntax, TurnContext, UNKNOWN_TOOL, split_system};
use crate::family::ChatFamily;
use crate::jinja::trim;
use crate::parse::{
    Attempt, Block, Parsed, Piece, ThinkingStart, pieces, split_calls, split_thinking,
};
use crate::tokens::Role;
use crate::vocabulary::{Builder, Vocabulary};

const TURN: Block = ["<|turn>", "<turn|>"];
const CHANNEL: Block = ["<|channel>", "<channel|>"];
const TOOL: Block = ["<|tool>", "<tool|>"];
const CALL: Block = ["<|tool_call>", "<tool_call|>"];
const RESULT: Block = ["<|tool_response>", "<tool_response|>"];
const TAGS: &[&str] = &[CHANNEL[0], CHANNEL[1], CALL[0], CALL[1], QUOTE];
#[rustfmt::skip]
const MARKERS: &[&str] = &[
    TURN[0], TURN[1], CHANNEL[0], CHANNEL[1], TOOL[0], TOOL[1], CALL[0], CALL[1], RESULT[0],
    RESULT[1], QUOTE, "<|think|>", "<bos>",
];

pub(crate) struct Gemma4;

/// What the text so far has left open.
#[derive(Clone, Copy, PartialEq)]
enum Open {
    Nothing,
    /// The turn's stop token has opened the first result.
    Result,
    /// The model's message, after a result.
    Message,
}

impl Syntax for Gemma4 {
    fn family(&self) -> ChatFamily {
        ChatFamily::Gemma4
    }

    fn markers(&self) -> &'static [&'static str] {
        MARKERS
    }

    fn stops(&self) -> &'static [&'static str] {
        &[TURN[1], RESULT[0], "<eos>"]
    }

    fn template(&self) -> String {
        include_str!("../../templates/gemma4.jinja").to_owned()
    }

    fn preamble<'a>(
        &self,
        text: &mut Builder,
        messages: &'a [Message],
        tools: &[Value],
    ) -> &'a [Message] {
        let (system, rest) = split_system(messages);
        text.markup("<bos><|turn>system\n", Role::Frame)
            .markup("<|think|>\n", Role::System)
            .text(trim(system.unwrap_or_default()), Role::System);
        for function in tools.iter().map(|tool| &tool["function"]) {
            let name = function["name"].as_str().unwrap_or_default();
            text.markup("<|tool>declaration:", Role::System).text(name, Role::System);
            Notation::declaration(function).write(text, Role::System);
            text.tag(TOOL[1], Role::System);
        }
        text.markup("<turn|>\n", Role::Frame);
        rest
    }

    fn context(&self, text: &mut Builder, last_turn: &[u32], messages: &[Message]) {
        let mut names = called_names(text.vocabulary(), last_turn).into_iter();
        let mut open = Open::Nothing;
        if last_turn.last().copied() == text.vocabulary().control(RESULT[0]) {
            open = Open::Result;
        } else if !last_turn.is_empty() {
            text.text("\n", Role::Frame);
        }
        for message in messages {
            let (header, content, role) = match message {
                Message::System(system) => ("<|turn>system\n", system, Role::System),
                Message::User(user) => ("<|turn>user\n", user, Role::User),
                Message::Tool(result) => {
                    write_result(text, open, names.next().as_deref(), &result.content);
                    open = Open::Message;
                    continue;
                }
                Message::Assistant(_) => unreachable!("turns are split off before"),
            };
            text.markup(if open == Open::Message { "<turn|>\n" } else { "" }, Role::Frame);
            text.markup(header, Role::Frame)
                .text(trim(content), role)
                .markup("<turn|>\n", Role::Frame);
            open = Open::Nothing;
        }
    }

    fn header(&self, text: &mut Builder, context: TurnContext) {
        let header = if context.follows_result { "<|channel>thought\n" } else { "<|turn>model\n" };
        text.markup(header, Role::Frame);
    }

    fn turn(&self, text: &mut Builder, turn: &Turn, context: TurnContext) {
        if !turn.reasoning.is_empty() {
            text.markup(
                if context.follows_result { "" } else { "<|channel>thought\n" },
                Role::Thinking,
            )
            .text(&turn.reasoning, Role::Thinking)
            .markup("\n<channel|>", Role::Thinking);
        } else if context.follows_result {
            text.tag(CHANNEL[1], Role::Thinking);
        }
        text.text(trim(&turn.content), Role::Answer);
        for call in &turn.calls {
            text.markup("<|tool_call>call:", Role::ToolCall).text(&call.name, Role::ToolCall);
            Notation::arguments(&call.arguments).write(text, Role::ToolCall);
            text.tag(CALL[1], Role::ToolCall);
        }
        text.tag(if turn.calls.is_empty() { TURN[1] } else { RESULT[0] }, Role::Stop);
    }

    fn parse(
        &self,
        vocabulary: &Vocabulary,
        ids: &[u32],
        _: Option<u32>,
        context: TurnContext,
    ) -> Parsed {
        let pieces = pieces(vocabulary, ids, TAGS);
        let start = if context.follows_result {
            ThinkingStart::Prefilled
        } else {
            ThinkingStart::EitherTag
        };
        let (channel, rest) = split_thinking(&pieces, CHANNEL, start);
        let is_named =
            !context.follows_result || pieces.first().is_some_and(|first| first.is(CHANNEL[0]));
        let thinking = channel.strip_prefix("thought\n").filter(|_| is_named).unwrap_or(&channel);
        let (content, attempts) = split_calls(rest, CALL, read_call);
        Parsed::new(thinking.strip_suffix('\n').unwrap_or(thinking), trim(&content), attempts)
    }
}

fn write_result(text: &mut Builder, open: Open, name: Option<&str>, content: &str) {
    let opening = match open {
        Open::Nothing => "<|turn>model\n<|tool_response>response:",
        Open::Message => "<|tool_response>response:",
        Open::Result => "response:",
    };
    text.markup(opening, Role::Frame)
        .text(name.unwrap_or(UNKNOWN_TOOL), Role::Frame)
        .markup("{value:<|\"|>", Role::Frame)
        .text(content, Role::ToolResult)
        .markup("<|\"|>}<tool_response|>", Role::Frame);
}

/// From the ids, as a call that could not be read is answered too.
fn called_names(vocabulary: &Vocabulary, turn: &[u32]) -> Vec<String> {
    let pieces = pieces(vocabulary, turn, TAGS);
    let (_, rest) = split_thinking(&pieces, CHANNEL, ThinkingStart::EitherTag);
    let mut names = Vec::new();
    split_calls(rest, CALL, |call| {
        names.push(split_name(call).map_or(UNKNOWN_TOOL, |(name, _)| name).to_owned());
        read_call(call)
    });
    names
}

/// The name of a call, and the text from the brace after it to the first tag.
fn split_name(call: &[Piece]) -> Option<(&str, &str)> {
    let text = call.first()?.as_str().trim_start().strip_prefix("call:")?;
    Some(text.split_at(text.find('{')?))
}

fn read_call(call: &[Piece]) -> Attempt {
    let (name, start) = split_name(call).ok_or("a call is written as call:NAME{ARGUMENTS}")?;
    Ok(ToolCall { name: name.to_owned(), arguments: read_arguments(start, &call[1..])? })
}
