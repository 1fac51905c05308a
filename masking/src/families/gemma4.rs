//! Gemma 4's format, with thinking enabled.
//!
//! Tool results are written inside the model's own message. A turn with tool calls stops at the
//! token that opens the first result, and the next turn continues after the last result.

use arc_data::traces::{Message, ToolCall, Turn};
use serde_json::Value;

use super::gemma4_arguments::parse_arguments;
use super::gemma4_notation::{Notation, QUOTE};
use super::{Syntax, TurnContext, UNKNOWN_TOOL, split_system};
use crate::builder::TokenBuilder;
use crate::family::ChatFamily;
use crate::jinja::trim;
use crate::parse::{
    Block, CallAttempt, Parsed, Piece, ThinkingStart, decode_pieces, split_calls, split_thinking,
};
use crate::tokens::Role;
use crate::vocabulary::Vocabulary;

const TURN: Block = Block { open: "<|turn>", close: "<turn|>" };
const CHANNEL: Block = Block { open: "<|channel>", close: "<channel|>" };
const TOOL: Block = Block { open: "<|tool>", close: "<tool|>" };
const CALL: Block = Block { open: "<|tool_call>", close: "<tool_call|>" };
const RESULT: Block = Block { open: "<|tool_response>", close: "<tool_response|>" };
/// The tags that are looked for in a sampled turn.
const TAGS: &[&str] = &[CHANNEL.open, CHANNEL.close, CALL.open, CALL.close, QUOTE];
#[rustfmt::skip]
const REQUIRED_TAGS: &[&str] = &[
    TURN.open, TURN.close, CHANNEL.open, CHANNEL.close, TOOL.open, TOOL.close, CALL.open,
    CALL.close, RESULT.open, RESULT.close, QUOTE, "<|think|>", "<bos>",
];

pub(crate) struct Gemma4;

/// Which block is still open at the end of the text that has been written.
#[derive(Clone, Copy, PartialEq)]
enum Open {
    Nothing,
    /// The first tool result, which the turn's stop token has opened.
    Result,
    /// The model's message, after a complete tool result.
    Message,
}

impl Syntax for Gemma4 {
    fn family(&self) -> ChatFamily {
        ChatFamily::Gemma4
    }

    fn required_tags(&self) -> &'static [&'static str] {
        REQUIRED_TAGS
    }

    fn stop_tags(&self) -> &'static [&'static str] {
        &[TURN.close, RESULT.open, "<eos>"]
    }

    fn template(&self) -> String {
        include_str!("../../templates/gemma4.jinja").to_owned()
    }

    fn write_preamble<'a>(
        &self,
        out: &mut TokenBuilder,
        messages: &'a [Message],
        tools: &[Value],
    ) -> &'a [Message] {
        let (system, rest) = split_system(messages);
        out.markup("<bos><|turn>system\n", Role::Frame)
            .markup("<|think|>\n", Role::System)
            .text(trim(system.unwrap_or_default()), Role::System);
        for tool in tools {
            let function = &tool["function"];
            let name = function["name"].as_str().unwrap_or_default();
            out.markup("<|tool>declaration:", Role::System).text(name, Role::System);
            Notation::declaration(function).write(out, Role::System);
            out.tag(TOOL.close, Role::System);
        }
        out.markup("<turn|>\n", Role::Frame);
        rest
    }

    fn write_context(&self, out: &mut TokenBuilder, last_turn: &[u32], messages: &[Message]) {
        let mut called_tools = called_tools(out.vocabulary(), last_turn).into_iter();
        let mut open = Open::Nothing;
        if last_turn.last().copied() == out.vocabulary().control_id(RESULT.open) {
            open = Open::Result;
        } else if !last_turn.is_empty() {
            out.text("\n", Role::Frame);
        }

        for message in messages {
            match message {
                Message::System(system) => {
                    write_message(out, open, "<|turn>system\n", system, Role::System);
                    open = Open::Nothing;
                }
                Message::User(user) => {
                    write_message(out, open, "<|turn>user\n", user, Role::User);
                    open = Open::Nothing;
                }
                Message::Tool(result) => {
                    write_result(out, open, called_tools.next().as_deref(), &result.content);
                    open = Open::Message;
                }
                Message::Assistant(_) => unreachable!("context holds no assistant turn"),
            }
        }
    }

    fn write_header(&self, out: &mut TokenBuilder, context: TurnContext) {
        let header =
            if context.follows_tool_result { "<|channel>thought\n" } else { "<|turn>model\n" };
        out.markup(header, Role::Frame);
    }

    fn write_turn(&self, out: &mut TokenBuilder, turn: &Turn, context: TurnContext) {
        // After a tool result, the header has already opened the thought channel.
        if !turn.reasoning.is_empty() {
            if !context.follows_tool_result {
                out.markup("<|channel>thought\n", Role::Thinking);
            }
            out.text(&turn.reasoning, Role::Thinking).markup("\n<channel|>", Role::Thinking);
        } else if context.follows_tool_result {
            out.tag(CHANNEL.close, Role::Thinking);
        }

        out.text(trim(&turn.content), Role::Answer);
        for call in &turn.calls {
            out.markup("<|tool_call>call:", Role::ToolCall).text(&call.name, Role::ToolCall);
            Notation::arguments(&call.arguments).write(out, Role::ToolCall);
            out.tag(CALL.close, Role::ToolCall);
        }

        let stop_tag = if turn.calls.is_empty() { TURN.close } else { RESULT.open };
        out.tag(stop_tag, Role::Stop);
    }

    fn parse_turn(
        &self,
        vocabulary: &Vocabulary,
        ids: &[u32],
        _stop_id: Option<u32>,
        context: TurnContext,
    ) -> Parsed {
        let pieces = decode_pieces(vocabulary, ids, TAGS);
        let start = if context.follows_tool_result {
            ThinkingStart::Prefilled
        } else {
            ThinkingStart::EitherTag
        };
        let (channel, rest) = split_thinking(&pieces, CHANNEL, start);

        // The channel's name is in the sampled text, unless the prompt opened the channel.
        let starts_with_tag = pieces.first().is_some_and(|first| first.is_tag(CHANNEL.open));
        let mut thinking = channel.as_str();
        if !context.follows_tool_result || starts_with_tag {
            thinking = thinking.strip_prefix("thought\n").unwrap_or(thinking);
        }
        let thinking = thinking.strip_suffix('\n').unwrap_or(thinking);

        let (content, attempts) = split_calls(rest, CALL, parse_call);
        Parsed::new(thinking, trim(&content), attempts)
    }
}

/// Writes a system or user message, after closing the model's message if that is still open.
fn write_message(
    out: &mut TokenBuilder,
    open: Open,
    header: &'static str,
    content: &str,
    role: Role,
) {
    if open == Open::Message {
        out.markup("<turn|>\n", Role::Frame);
    }
    out.markup(header, Role::Frame).text(trim(content), role).markup("<turn|>\n", Role::Frame);
}

/// Writes a tool result. `name` is the name of the tool that was called, if known.
fn write_result(out: &mut TokenBuilder, open: Open, name: Option<&str>, content: &str) {
    let opening = match open {
        Open::Nothing => "<|turn>model\n<|tool_response>response:",
        Open::Message => "<|tool_response>response:",
        Open::Result => "response:",
    };
    out.markup(opening, Role::Frame)
        .text(name.unwrap_or(UNKNOWN_TOOL), Role::Frame)
        .markup("{value:<|\"|>", Role::Frame)
        .text(content, Role::ToolResult)
        .markup("<|\"|>}<tool_response|>", Role::Frame);
}

/// The tool name of each call in a turn. The names come from the ids, because a malformed call gets
/// a result too.
fn called_tools(vocabulary: &Vocabulary, turn: &[u32]) -> Vec<String> {
    let pieces = decode_pieces(vocabulary, turn, TAGS);
    let (_, rest) = split_thinking(&pieces, CHANNEL, ThinkingStart::EitherTag);

    let mut names = Vec::new();
    split_calls(rest, CALL, |call| {
        let name = split_name(call).map_or(UNKNOWN_TOOL, |(name, _)| name);
        names.push(name.to_owned());
        parse_call(call)
    });
    names
}

/// Splits the first piece of a call, `call:NAME{...`, into the name and the text from the brace on.
fn split_name(call: &[Piece]) -> Option<(&str, &str)> {
    let text = call.first()?.as_str().trim_start().strip_prefix("call:")?;
    Some(text.split_at(text.find('{')?))
}

fn parse_call(call: &[Piece]) -> CallAttempt {
    let (name, first_text) = split_name(call).ok_or("a call is written as call:NAME{ARGUMENTS}")?;
    let arguments = parse_arguments(first_text, &call[1..])?;
    Ok(ToolCall { name: name.to_owned(), arguments })
}
