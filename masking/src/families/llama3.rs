//! Llama 3: the tools stand in the first user message, and a call is bare JSON. Its models do not
//! think, so a turn has a thinking block only if it has thinking to keep.

use arc_data::files::parse_json;
use arc_data::traces::{Message, ToolCall, Turn, python_json};
use serde::de::IgnoredAny;
use serde_json::{Deserializer, Value};

use super::chatml::{THINK, write_thinking};
use super::{Syntax, TurnContext, split_system};
use crate::family::ChatFamily;
use crate::jinja::{DATE, assignment, indented_json, trim};
use crate::parse::{Attempt, Parsed, ThinkingStart, pieces, spell, split_at, split_thinking};
use crate::tokens::Role;
use crate::vocabulary::{Builder, Vocabulary};

const BEGIN: &str = "<|begin_of_text|>";
const HEADER: [&str; 2] = ["<|start_header_id|>", "<|end_header_id|>"];
const EOT: &str = "<|eot_id|>";
/// The models often start a call with it, though their template does not.
const PYTHON_TAG: &str = "<|python_tag|>";

// The wording of Llama 3.1's template, which its models were trained on.
const BEFORE_DATE: &str = "Cutting Knowledge Date: December 2023\nToday Date: ";
const BEFORE_TOOLS: &str = "Given the following functions, please respond with a JSON for a \
    function call with its proper arguments that best answers the given prompt.\n\nRespond in the \
    format {\"name\": function name, \"parameters\": dictionary of argument name and its value}.\
    Do not use variables.\n\n";

pub(crate) struct Llama3 {
    /// From 3.1 on, every conversation starts with a system message that gives dates.
    pub(crate) is_dated: bool,
}

impl Syntax for Llama3 {
    fn family(&self) -> ChatFamily {
        ChatFamily::Llama3
    }

    fn markers(&self) -> &'static [&'static str] {
        &[BEGIN, HEADER[0], HEADER[1], EOT]
    }

    fn stops(&self) -> &'static [&'static str] {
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

    fn preamble<'a>(
        &self,
        text: &mut Builder,
        messages: &'a [Message],
        tools: &[Value],
    ) -> &'a [Message] {
        text.tag(BEGIN, Role::Frame);
        if !self.is_dated && tools.is_empty() {
            return messages;
        }
        let (system, mut rest) = split_system(messages);
        open(text, "system")
            .text(if tools.is_empty() { "" } else { "Environment: ipython\n" }, Role::System)
            .text(&dates(), Role::System)
            .text(trim(system.unwrap_or_default()), Role::System)
            .tag(EOT, Role::Frame);
        if !tools.is_empty() {
            open(text, "user").text(BEFORE_TOOLS, Role::System);
            for tool in tools {
                text.text(&indented_json(tool, 4), Role::System).text("\n\n", Role::System);
            }
            if let [Message::User(user), after @ ..] = rest {
                text.text(trim(user), Role::User);
                rest = after;
            }
            text.tag(EOT, Role::Frame);
        }
        rest
    }

    fn context(&self, text: &mut Builder, _: &[u32], messages: &[Message]) {
        for message in messages {
            match message {
                Message::System(system) => open(text, "system").text(trim(system), Role::System),
                Message::User(user) => open(text, "user").text(trim(user), Role::User),
                Message::Tool(result) => {
                    open(text, "ipython").text(&python_json(&result.content), Role::ToolResult)
                }
                Message::Assistant(_) => unreachable!("turns are split off before"),
            }
            .tag(EOT, Role::Frame);
        }
    }

    fn header(&self, text: &mut Builder, _: TurnContext) {
        open(text, "assistant");
    }

    fn turn(&self, text: &mut Builder, turn: &Turn, _: TurnContext) {
        if !turn.reasoning.is_empty() {
            write_thinking(text, &turn.reasoning);
        }
        let content = trim(&turn.content);
        text.text(content, Role::Answer);
        let mut gap = if content.is_empty() { "" } else { "\n" };
        for call in &turn.calls {
            let (name, arguments) = (python_json(&call.name), python_json(&call.arguments));
            text.text(
                &format!("{gap}{{\"name\": {name}, \"parameters\": {arguments}}}"),
                Role::ToolCall,
            );
            gap = "; ";
        }
        text.tag(EOT, Role::Stop);
    }

    fn parse(
        &self,
        vocabulary: &Vocabulary,
        ids: &[u32],
        _: Option<u32>,
        _: TurnContext,
    ) -> Parsed {
        let pieces = pieces(vocabulary, ids, &[THINK[0], THINK[1], PYTHON_TAG]);
        let (thinking, rest) = split_thinking(&pieces, THINK, ThinkingStart::OpeningTag);
        let (thinking, whole) = (thinking.trim_matches('\n'), spell(rest));
        let found = match split_at(rest, PYTHON_TAG) {
            Some((before, calls)) => Some((spell(before), read_calls(&spell(calls)))),
            None => find_calls(trim(&whole)),
        };
        match found {
            Some((content, Ok(calls))) => {
                Parsed::new(thinking, trim(&content), calls.into_iter().map(Ok).collect())
            }
            Some((_, Err(cause))) => Parsed::new(thinking, trim(&whole), vec![Err(cause)]),
            None => Parsed::new(thinking, trim(&whole), Vec::new()),
        }
    }
}

fn dates() -> String {
    format!("{BEFORE_DATE}{DATE}\n\n")
}

fn open<'a, 'b>(text: &'a mut Builder<'b>, author: &str) -> &'a mut Builder<'b> {
    text.tag(HEADER[0], Role::Frame).text(author, Role::Frame);
    text.tag(HEADER[1], Role::Frame).text("\n\n", Role::Frame)
}

/// No token marks a call, so it is known by its shape, as the whole text or as its last line.
/// Returns the content before it too.
fn find_calls(text: &str) -> Option<(String, Result<Vec<ToolCall>, String>)> {
    let read = |content: &str, calls: &str| {
        let first_key = calls.strip_prefix('{')?.trim_start();
        let is_call = ["\"name\"", "\"type\""].iter().any(|key| first_key.starts_with(key))
            && calls.contains("\"name\"")
            && ["\"parameters\"", "\"arguments\""].iter().any(|key| calls.contains(key));
        is_call.then(|| (content.to_owned(), read_calls(calls)))
    };
    let last_line = text.rsplit_once('\n').and_then(|(content, line)| read(content, line));
    read("", text).into_iter().chain(last_line).min_by_key(|(_, calls)| calls.is_err())
}

fn read_calls(mut rest: &str) -> Result<Vec<ToolCall>, String> {
    let mut calls = Vec::new();
    while calls.is_empty() || !rest.is_empty() {
        let mut values = Deserializer::from_str(rest).into_iter::<IgnoredAny>();
        let is_whole = matches!(values.next(), Some(Ok(_)));
        let (call, after) = rest.split_at(if is_whole { values.byte_offset() } else { rest.len() });
        calls.push(read_call(call)?);
        rest = after.trim_start_matches(|c: char| c == ';' || c.is_whitespace());
    }
    Ok(calls)
}

fn read_call(text: &str) -> Attempt {
    let call = parse_json(text.as_bytes())?;
    // The models also use the key that most other formats have.
    let arguments = call.get("parameters").unwrap_or(&call["arguments"]);
    match (&call["name"], arguments) {
        (Value::String(name), Value::Object(arguments)) => {
            Ok(ToolCall { name: name.clone(), arguments: arguments.clone() })
        }
        _ => Err("a call needs a `name` and an object of `parameters`".to_owned()),
    }
}
