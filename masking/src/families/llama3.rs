//! Llama 3's format: the tool schemas go into the first user message, and a tool call is JSON
//! without any tags. Llama's own template has no thinking. A turn that has reasoning, such as a
//! teacher's, gets a thinking block here, and any other turn gets none.

use arc_data::files::parse_json;
use arc_data::traces::{Message, ToolCall, Turn, python_json};
use serde::de::IgnoredAny;
use serde_json::{Deserializer, Value};

use super::chatml::{THINK, write_thinking};
use super::{Syntax, TurnContext, split_system};
use crate::builder::TokenBuilder;
use crate::family::ChatFamily;
use crate::jinja::{DATE, assignment, indented_json, trim};
use crate::parse::{
    Block, CallAttempt, Parsed, ThinkingStart, decode_pieces, join_pieces, split_at_tag,
    split_thinking,
};
use crate::tokens::Role;
use crate::vocabulary::Vocabulary;

const BEGIN: &str = "<|begin_of_text|>";
const HEADER: Block = Block { open: "<|start_header_id|>", close: "<|end_header_id|>" };
const EOT: &str = "<|eot_id|>";
/// The models often start a tool call with this tag, though their template does not.
const PYTHON_TAG: &str = "<|python_tag|>";

// The wording of Llama 3.1's template, which its models were trained on.
const BEFORE_DATE: &str = "Cutting Knowledge Date: December 2023\nToday Date: ";
const BEFORE_TOOLS: &str = "Given the following functions, please respond with a JSON for a \
    function call with its proper arguments that best answers the given prompt.\n\nRespond in the \
    format {\"name\": function name, \"parameters\": dictionary of argument name and its value}.\
    Do not use variables.\n\n";

pub(crate) struct Llama3 {
    /// Whether every conversation starts with a system message that gives the knowledge cutoff and
    /// today's date, as it does from Llama 3.1 on. Llama 3.0 has no format for tools, so with tools it
    /// gets 3.1's system message too.
    pub(crate) is_dated: bool,
}

impl Syntax for Llama3 {
    fn family(&self) -> ChatFamily {
        ChatFamily::Llama3
    }

    fn required_tags(&self) -> &'static [&'static str] {
        &[BEGIN, HEADER.open, HEADER.close, EOT]
    }

    fn stop_tags(&self) -> &'static [&'static str] {
        &[EOT, "<|eom_id|>", "<|end_of_text|>"]
    }

    fn template(&self) -> String {
        let variables = [
            assignment("is_dated", &self.is_dated),
            assignment("dates", &dates()),
            assignment("before_tools", &BEFORE_TOOLS),
        ];
        variables.concat() + include_str!("../../templates/llama3.jinja")
    }

    fn write_preamble<'a>(
        &self,
        out: &mut TokenBuilder,
        messages: &'a [Message],
        tools: &[Value],
    ) -> &'a [Message] {
        out.tag(BEGIN, Role::Frame);
        if !self.is_dated && tools.is_empty() {
            return messages;
        }

        let (system, rest) = split_system(messages);
        open_message(out, "system");
        if !tools.is_empty() {
            out.text("Environment: ipython\n", Role::System);
        }
        out.text(&dates(), Role::System)
            .text(trim(system.unwrap_or_default()), Role::System)
            .tag(EOT, Role::Frame);

        if tools.is_empty() { rest } else { write_tools_message(out, tools, rest) }
    }

    fn write_context(&self, out: &mut TokenBuilder, _last_turn: &[u32], messages: &[Message]) {
        for message in messages {
            match message {
                Message::System(system) => {
                    open_message(out, "system").text(trim(system), Role::System)
                }
                Message::User(user) => open_message(out, "user").text(trim(user), Role::User),
                // The official template writes a result as a JSON string, quotes included.
                Message::Tool(result) => open_message(out, "ipython")
                    .text(&python_json(&result.content), Role::ToolResult),
                Message::Assistant(_) => unreachable!("context holds no assistant turn"),
            };
            out.tag(EOT, Role::Frame);
        }
    }

    fn write_header(&self, out: &mut TokenBuilder, _context: TurnContext) {
        open_message(out, "assistant");
    }

    fn write_turn(&self, out: &mut TokenBuilder, turn: &Turn, _context: TurnContext) {
        if !turn.reasoning.is_empty() {
            write_thinking(out, &turn.reasoning);
        }
        let content = trim(&turn.content);
        out.text(content, Role::Answer);

        let mut separator = if content.is_empty() { "" } else { "\n" };
        for call in &turn.calls {
            let name = python_json(&call.name);
            let arguments = python_json(&call.arguments);
            let text = format!("{separator}{{\"name\": {name}, \"parameters\": {arguments}}}");
            out.text(&text, Role::ToolCall);
            separator = "; ";
        }
        out.tag(EOT, Role::Stop);
    }

    fn parse_turn(
        &self,
        vocabulary: &Vocabulary,
        ids: &[u32],
        _stop_id: Option<u32>,
        _context: TurnContext,
    ) -> Parsed {
        let pieces = decode_pieces(vocabulary, ids, &[THINK.open, THINK.close, PYTHON_TAG]);
        let (thinking, rest) = split_thinking(&pieces, THINK, ThinkingStart::OpeningTag);
        let thinking = thinking.trim_matches('\n');
        let text = join_pieces(rest);
        let text = trim(&text);

        let found = match split_at_tag(rest, PYTHON_TAG) {
            Some((before, after)) => Some(FoundCalls {
                content: join_pieces(before),
                calls: parse_calls(&join_pieces(after)),
            }),
            None => find_untagged_calls(text),
        };
        let Some(found) = found else {
            return Parsed::new(thinking, text, Vec::new());
        };
        match found.calls {
            Ok(calls) => {
                Parsed::new(thinking, trim(&found.content), calls.into_iter().map(Ok).collect())
            }
            Err(cause) => Parsed::new(thinking, text, vec![Err(cause)]),
        }
    }
}

/// The lines of the system message that give the knowledge cutoff and today's date.
fn dates() -> String {
    format!("{BEFORE_DATE}{DATE}\n\n")
}

fn open_message<'a, 'b>(out: &'a mut TokenBuilder<'b>, author: &str) -> &'a mut TokenBuilder<'b> {
    out.tag(HEADER.open, Role::Frame)
        .text(author, Role::Frame)
        .tag(HEADER.close, Role::Frame)
        .text("\n\n", Role::Frame)
}

/// Writes a user message that lists the tools. If `messages` starts with a user message, its text
/// goes after the tools. Returns the messages still to be written.
fn write_tools_message<'a>(
    out: &mut TokenBuilder,
    tools: &[Value],
    messages: &'a [Message],
) -> &'a [Message] {
    open_message(out, "user").text(BEFORE_TOOLS, Role::System);
    for tool in tools {
        out.text(&indented_json(tool, 4), Role::System).text("\n\n", Role::System);
    }

    let mut rest = messages;
    if let [Message::User(user), after @ ..] = messages {
        out.text(trim(user), Role::User);
        rest = after;
    }
    out.tag(EOT, Role::Frame);
    rest
}

/// The end of a turn that seems to hold tool calls.
struct FoundCalls {
    /// The text before the calls.
    content: String,
    /// The calls, or what is wrong with the first malformed call.
    calls: Result<Vec<ToolCall>, String>,
}

/// Finds calls that no tag marks, by their shape. They are either the whole text or its last line.
fn find_untagged_calls(text: &str) -> Option<FoundCalls> {
    let mut candidates = Vec::new();
    if looks_like_call(text) {
        candidates.push(FoundCalls { content: String::new(), calls: parse_calls(text) });
    }
    if let Some((content, last_line)) = text.rsplit_once('\n')
        && looks_like_call(last_line)
    {
        candidates.push(FoundCalls { content: content.to_owned(), calls: parse_calls(last_line) });
    }
    // The first candidate that parses wins, or else the first of all.
    candidates.into_iter().min_by_key(|found| found.calls.is_err())
}

/// Whether `text` starts like the JSON of a tool call and has its keys. The JSON may be malformed.
fn looks_like_call(text: &str) -> bool {
    let Some(after_brace) = text.strip_prefix('{') else {
        return false;
    };
    let first_key = after_brace.trim_start();
    // The models sometimes put `"type": "function"` before the name.
    let starts_like_call = first_key.starts_with("\"name\"") || first_key.starts_with("\"type\"");
    starts_like_call
        && text.contains("\"name\"")
        && (text.contains("\"parameters\"") || text.contains("\"arguments\""))
}

/// Parses one or more calls, which are separated by semicolons or whitespace.
fn parse_calls(text: &str) -> Result<Vec<ToolCall>, String> {
    let mut calls = Vec::new();
    let mut rest = text;
    loop {
        let (call, after) = rest.split_at(first_json_length(rest));
        calls.push(parse_call(call)?);
        rest = after.trim_start_matches(|c: char| c == ';' || c.is_whitespace());
        if rest.is_empty() {
            return Ok(calls);
        }
    }
}

/// The length of the JSON value at the start of `text`, or of all `text` if the JSON is malformed.
fn first_json_length(text: &str) -> usize {
    let mut values = Deserializer::from_str(text).into_iter::<IgnoredAny>();
    match values.next() {
        Some(Ok(_)) => values.byte_offset(),
        _ => text.len(),
    }
}

fn parse_call(text: &str) -> CallAttempt {
    let call = parse_json(text.as_bytes())?;
    // The models sometimes write `arguments`, as most other formats do.
    let arguments = call.get("parameters").unwrap_or(&call["arguments"]);
    match (&call["name"], arguments) {
        (Value::String(name), Value::Object(arguments)) => {
            Ok(ToolCall { name: name.clone(), arguments: arguments.clone() })
        }
        _ => Err("a call needs a `name` and an object of `parameters`".to_owned()),
    }
}
