//! Harmony, the format of gpt-oss. A turn is a series of messages, each on a channel: thinking on
//! `analysis`, tool calls and the text before them on `commentary`, and the answer on `final`.
//! A message is written as `<|start|>AUTHOR<|channel|>CHANNEL<|message|>BODY<|end|>`.

use arc_data::files::parse_json;
use arc_data::traces::{Message, ToolCall, Turn, python_json};
use serde_json::{Map, Value};

use super::harmony_tools::declare_tools;
use super::{Syntax, TurnContext, UNKNOWN_TOOL, split_system};
use crate::builder::TokenBuilder;
use crate::family::ChatFamily;
use crate::jinja::assignment;
use crate::parse::{CallAttempt, Parsed, Piece, decode_pieces, join_pieces, split_at_tag};
use crate::tokens::Role;
use crate::vocabulary::Vocabulary;

const START: &str = "<|start|>";
const CHANNEL: &str = "<|channel|>";
const CONSTRAIN: &str = "<|constrain|>";
const MESSAGE: &str = "<|message|>";
const END: &str = "<|end|>";
const CALL: &str = "<|call|>";
const RETURN: &str = "<|return|>";
const TAGS: &[&str] = &[START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN];

// The wording of gpt-oss's template, which its models were trained on.
const SYSTEM: &str = "You are ChatGPT, a large language model trained by OpenAI.\nKnowledge \
    cutoff: 2024-06\n\nReasoning: medium\n\n# Valid channels: analysis, commentary, final. Channel \
    must be included for every message.";
const TOOLS_CHANNEL: &str =
    "\nCalls to these tools must go to the commentary channel: 'functions'.";

pub(crate) struct Harmony {
    /// Whether a tool result is written as a JSON string, as OpenAI's template does. Unsloth's
    /// template writes the result unchanged.
    pub(crate) quotes_results: bool,
}

impl Syntax for Harmony {
    fn family(&self) -> ChatFamily {
        ChatFamily::Harmony
    }

    fn required_tags(&self) -> &'static [&'static str] {
        TAGS
    }

    fn stop_tags(&self) -> &'static [&'static str] {
        &[RETURN, CALL]
    }

    fn template(&self) -> String {
        let variables = [
            assignment("system", &SYSTEM),
            assignment("tools_channel", &TOOLS_CHANNEL),
            assignment("quotes_results", &self.quotes_results),
        ];
        variables.concat() + include_str!("../../templates/harmony.jinja")
    }

    fn write_preamble<'a>(
        &self,
        out: &mut TokenBuilder,
        messages: &'a [Message],
        tools: &[Value],
    ) -> &'a [Message] {
        out.markup("<|start|>system<|message|>", Role::Frame).text(SYSTEM, Role::System);
        if !tools.is_empty() {
            out.text(TOOLS_CHANNEL, Role::System);
        }
        out.tag(END, Role::Frame);

        // The conversation's own system prompt and its tools go into a developer message.
        let (instructions, rest) = split_system(messages);
        let mut developer = String::new();
        if let Some(instructions) = instructions.filter(|text| !text.is_empty()) {
            developer += &format!("# Instructions\n\n{instructions}\n\n");
        }
        if !tools.is_empty() {
            developer += &declare_tools(tools);
        }
        if !developer.is_empty() {
            self.write_context(out, &[], &[Message::System(developer)]);
        }
        rest
    }

    fn write_context(&self, out: &mut TokenBuilder, last_turn: &[u32], messages: &[Message]) {
        // The names of the tools come from the ids, because a malformed call gets a result too.
        let pieces = decode_pieces(out.vocabulary(), last_turn, TAGS);
        let mut called_tools = split_messages(&pieces).filter_map(|sampled| sampled.recipient());

        for message in messages {
            match message {
                Message::System(system) => {
                    out.markup("<|start|>developer<|message|>", Role::Frame)
                        .text(system, Role::System);
                }
                Message::User(user) => {
                    out.markup("<|start|>user<|message|>", Role::Frame).text(user, Role::User);
                }
                Message::Tool(result) => {
                    self.write_result(out, called_tools.next(), &result.content);
                }
                Message::Assistant(_) => unreachable!("context holds no assistant turn"),
            }
            out.tag(END, Role::Frame);
        }
    }

    fn write_header(&self, out: &mut TokenBuilder, _context: TurnContext) {
        out.markup("<|start|>assistant", Role::Frame);
    }

    fn write_turn(&self, out: &mut TokenBuilder, turn: &Turn, _context: TurnContext) {
        write_non_final_message(
            out,
            "<|channel|>analysis<|message|>",
            &turn.reasoning,
            Role::Thinking,
        );

        if turn.calls.is_empty() {
            out.markup("<|channel|>final<|message|>", Role::Answer)
                .text(&turn.content, Role::Answer)
                .tag(RETURN, Role::Stop);
            return;
        }

        write_non_final_message(
            out,
            "<|channel|>commentary<|message|>",
            &turn.content,
            Role::Answer,
        );
        for (index, call) in turn.calls.iter().enumerate() {
            if index > 0 {
                out.markup("<|call|><|start|>assistant", Role::ToolCall);
            }
            out.text(&format!(" to=functions.{}", call.name), Role::ToolCall)
                .markup("<|channel|>commentary json<|message|>", Role::ToolCall)
                .text(&python_json(&call.arguments), Role::ToolCall);
        }
        out.tag(CALL, Role::Stop);
    }

    fn parse_turn(
        &self,
        vocabulary: &Vocabulary,
        ids: &[u32],
        stop_id: Option<u32>,
        _context: TurnContext,
    ) -> Parsed {
        let pieces = decode_pieces(vocabulary, ids, TAGS);
        let mut thinking = Vec::new();
        let mut content = Vec::new();
        let mut attempts = Vec::new();
        for message in split_messages(&pieces) {
            let body = join_pieces(message.body);
            if let Some(recipient) = message.recipient() {
                let attempt = parse_call(recipient, &body);
                if attempt.is_err() {
                    content.push(body);
                }
                attempts.push(attempt);
            } else if message.channel() == Some("analysis") {
                thinking.push(body);
            } else {
                content.push(body);
            }
        }

        if attempts.is_empty() && stop_id == vocabulary.control_id(CALL) {
            attempts.push(Err("a call needs `to=functions.NAME` in its header".to_owned()));
        }
        Parsed::new(&thinking.join("\n\n"), &content.join("\n\n"), attempts)
    }
}

impl Harmony {
    /// Writes a tool result, without its `<|end|>`. `tool` is the recipient of the call, if known.
    fn write_result(&self, out: &mut TokenBuilder, tool: Option<&str>, content: &str) {
        let unknown_tool = format!("functions.{UNKNOWN_TOOL}");
        out.tag(START, Role::Frame)
            .text(tool.unwrap_or(&unknown_tool), Role::Frame)
            .markup(" to=assistant<|channel|>commentary<|message|>", Role::Frame);
        if self.quotes_results {
            out.text(&python_json(&content), Role::ToolResult);
        } else {
            out.text(content, Role::ToolResult);
        }
    }
}

/// Writes a message of a turn and starts the next message. An empty `body` writes nothing.
fn write_non_final_message(out: &mut TokenBuilder, header: &'static str, body: &str, role: Role) {
    if !body.is_empty() {
        out.markup(header, role).text(body, role).markup("<|end|><|start|>assistant", role);
    }
}

/// One message of a sampled turn, split at `<|message|>`.
struct SampledMessage<'a> {
    header: &'a [Piece],
    body: &'a [Piece],
}

impl<'a> SampledMessage<'a> {
    /// `None` for a message that was truncated within its header.
    fn parse(pieces: &'a [Piece]) -> Option<Self> {
        if let Some((header, body)) = split_at_tag(pieces, MESSAGE) {
            return Some(Self { header, body });
        }
        match pieces {
            // Text without any header is kept as content.
            [Piece::Text(text)] if !text.starts_with(" to=") => {
                Some(Self { header: &[], body: pieces })
            }
            _ => None,
        }
    }

    /// The tool after `to=`, anywhere in the header: the models write it after the channel, and
    /// their template writes it before.
    fn recipient(&self) -> Option<&'a str> {
        let mut words = self.header.iter().flat_map(|piece| piece.as_str().split_whitespace());
        words.find_map(|word| word.strip_prefix("to="))
    }

    fn channel(&self) -> Option<&'a str> {
        let (_, after_tag) = split_at_tag(self.header, CHANNEL)?;
        after_tag.first()?.as_str().split_whitespace().next()
    }
}

/// The messages of a sampled turn. If the model writes a message in the name of the user or a tool,
/// that message and all later ones are dropped.
fn split_messages(pieces: &[Piece]) -> impl Iterator<Item = SampledMessage<'_>> {
    let ends_message = |piece: &Piece| [END, CALL, RETURN].iter().any(|tag| piece.is_tag(tag));
    pieces
        .split(ends_message)
        .take_while(|message| is_from_assistant(message))
        .filter_map(SampledMessage::parse)
}

fn is_from_assistant(message: &[Piece]) -> bool {
    match message {
        [start, author, ..] if start.is_tag(START) => author.as_str().starts_with("assistant"),
        // The first message has no author, since `<|start|>assistant` is part of the prompt.
        _ => true,
    }
}

fn parse_call(recipient: &str, body: &str) -> CallAttempt {
    let arguments = match parse_json(body.as_bytes()) {
        Ok(Value::Object(arguments)) => arguments,
        // The models were trained with a built-in tool of this name, which takes plain code.
        _ if recipient == "python" => Map::from_iter([("code".to_owned(), body.into())]),
        Ok(_) => return Err("the arguments of a call must be a JSON object".to_owned()),
        Err(cause) => return Err(cause),
    };
    let name = recipient.strip_prefix("functions.").unwrap_or(recipient);
    Ok(ToolCall { name: name.to_owned(), arguments })
}
