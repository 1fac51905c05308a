//! Harmony, the format of gpt-oss. A turn is a series of messages, each on a channel: thinking on
//! `analysis`, calls and the words before them on `commentary`, and the answer on `final`.

use arc_data::files::parse_json;
use arc_data::traces::{Message, ToolCall, Turn, python_json};
use serde_json::{Map, Value};

use super::harmony_tools::declare_tools;
use super::{Syntax, TurnContext, UNKNOWN_TOOL, split_system};
use crate::family::ChatFamily;
use crate::jinja::assignment;
use crate::parse::{Attempt, Parsed, Piece, pieces, spell, split_at};
use crate::tokens::Role;
use crate::vocabulary::{Builder, Vocabulary};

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
    /// OpenAI's template writes a tool's result as a JSON string, and Unsloth's as it is.
    pub(crate) quotes_results: bool,
}

impl Syntax for Harmony {
    fn family(&self) -> ChatFamily {
        ChatFamily::Harmony
    }

    fn markers(&self) -> &'static [&'static str] {
        TAGS
    }

    fn stops(&self) -> &'static [&'static str] {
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

    fn preamble<'a>(
        &self,
        text: &mut Builder,
        messages: &'a [Message],
        tools: &[Value],
    ) -> &'a [Message] {
        text.markup("<|start|>system<|message|>", Role::Frame)
            .text(SYSTEM, Role::System)
            .text(if tools.is_empty() { "" } else { TOOLS_CHANNEL }, Role::System)
            .tag(END, Role::Frame);
        let (instructions, rest) = split_system(messages);
        let instructions = instructions.filter(|instructions| !instructions.is_empty());
        let mut developer =
            instructions.map_or(String::new(), |text| format!("# Instructions\n\n{text}\n\n"));
        if !tools.is_empty() {
            developer += &declare_tools(tools);
        }
        if !developer.is_empty() {
            self.context(text, &[], &[Message::System(developer)]);
        }
        rest
    }

    fn context(&self, text: &mut Builder, last_turn: &[u32], messages: &[Message]) {
        // From the ids, as a call that could not be read is answered too.
        let pieces = pieces(text.vocabulary(), last_turn, TAGS);
        let mut recipients = split_messages(&pieces).filter_map(|sampled| sampled.recipient());
        for message in messages {
            match message {
                Message::System(system) => text
                    .markup("<|start|>developer<|message|>", Role::Frame)
                    .text(system, Role::System),
                Message::User(user) => {
                    text.markup("<|start|>user<|message|>", Role::Frame).text(user, Role::User)
                }
                Message::Tool(result) => {
                    let unknown = format!("functions.{UNKNOWN_TOOL}");
                    let content = if self.quotes_results {
                        python_json(&result.content)
                    } else {
                        result.content.clone()
                    };
                    text.tag(START, Role::Frame)
                        .text(recipients.next().unwrap_or(&unknown), Role::Frame)
                        .markup(" to=assistant<|channel|>commentary<|message|>", Role::Frame)
                        .text(&content, Role::ToolResult)
                }
                Message::Assistant(_) => unreachable!("turns are split off before"),
            }
            .tag(END, Role::Frame);
        }
    }

    fn header(&self, text: &mut Builder, _: TurnContext) {
        text.markup("<|start|>assistant", Role::Frame);
    }

    fn turn(&self, text: &mut Builder, turn: &Turn, _: TurnContext) {
        let mut write_before_more = |channel, body: &str, role| {
            if !body.is_empty() {
                text.markup(channel, role)
                    .text(body, role)
                    .markup("<|end|><|start|>assistant", role);
            }
        };
        write_before_more("<|channel|>analysis<|message|>", &turn.reasoning, Role::Thinking);
        if turn.calls.is_empty() {
            text.markup("<|channel|>final<|message|>", Role::Answer)
                .text(&turn.content, Role::Answer);
            text.tag(RETURN, Role::Stop);
            return;
        }
        write_before_more("<|channel|>commentary<|message|>", &turn.content, Role::Answer);
        for (index, call) in turn.calls.iter().enumerate() {
            text.markup(if index > 0 { "<|call|><|start|>assistant" } else { "" }, Role::ToolCall)
                .text(&format!(" to=functions.{}", call.name), Role::ToolCall)
                .markup("<|channel|>commentary json<|message|>", Role::ToolCall)
                .text(&python_json(&call.arguments), Role::ToolCall);
        }
        text.tag(CALL, Role::Stop);
    }

    fn parse(
        &self,
        vocabulary: &Vocabulary,
        ids: &[u32],
        stop: Option<u32>,
        _: TurnContext,
    ) -> Parsed {
        let pieces = pieces(vocabulary, ids, TAGS);
        let (mut thinking, mut content, mut attempts) = (Vec::new(), Vec::new(), Vec::new());
        for message in split_messages(&pieces) {
            let body = spell(message.body);
            match message.recipient().map(|recipient| read_call(recipient, &body)) {
                Some(attempt) => {
                    content.extend(attempt.is_err().then_some(body));
                    attempts.push(attempt);
                }
                None if message.channel() == Some("analysis") => thinking.push(body),
                None => content.push(body),
            }
        }
        if attempts.is_empty() && stop == vocabulary.control(CALL) {
            attempts.push(Err("a call needs `to=functions.NAME` in its header".to_owned()));
        }
        Parsed::new(&thinking.join("\n\n"), &content.join("\n\n"), attempts)
    }
}

struct SampledMessage<'a> {
    header: &'a [Piece],
    body: &'a [Piece],
}

impl<'a> SampledMessage<'a> {
    /// The models write it after the channel, and their template writes it before.
    fn recipient(&self) -> Option<&'a str> {
        let mut words = self.header.iter().flat_map(|piece| piece.as_str().split_whitespace());
        words.find_map(|word| word.strip_prefix("to="))
    }

    fn channel(&self) -> Option<&'a str> {
        split_at(self.header, CHANNEL)?.1.first()?.as_str().split_whitespace().next()
    }
}

/// Stops at a message in another's name: a model that plays the user or a tool has no more to say.
fn split_messages(pieces: &[Piece]) -> impl Iterator<Item = SampledMessage<'_>> {
    let is_own = |message: &&[Piece]| match message {
        [start, author, ..] if start.is(START) => author.as_str().starts_with("assistant"),
        _ => true,
    };
    let messages = pieces.split(|piece| [END, CALL, RETURN].iter().any(|end| piece.is(end)));
    messages.take_while(is_own).filter_map(|message| match (split_at(message, MESSAGE), message) {
        (Some((header, body)), _) => Some(SampledMessage { header, body }),
        // Words without any header are kept as content. A header that was cut off says nothing.
        (None, [Piece::Text(text)]) if !text.starts_with(" to=") => {
            Some(SampledMessage { header: &[], body: message })
        }
        (None, _) => None,
    })
}

fn read_call(recipient: &str, body: &str) -> Attempt {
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
