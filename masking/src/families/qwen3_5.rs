//! Qwen3.5 to 3.8: ChatML whose prompt opens the thinking block, with calls in XML.

use arc_files::parse_json;
use arc_traces::{Message, ToolCall, Turn, python_json};
use serde_json::{Map, Value};

use super::chatml::{self, IM_END, TAGS, THINK, TOOL_CALL};
use super::{Syntax, TurnContext, split_system};
use crate::family::ChatFamily;
use crate::jinja::{assignment, text_or_json, trim};
use crate::parse::{Attempt, Parsed, ThinkingStart, pieces, spell, split_calls, split_thinking};
use crate::tokens::Role;
use crate::vocabulary::{Builder, Vocabulary};

// The wording of Qwen3.5's template, which its models were trained on.
const BEFORE_TOOLS: &str = "# Tools\n\nYou have access to the following functions:\n\n<tools>";
const AFTER_TOOLS: &str = "\n</tools>\n\nIf you choose to call a function ONLY reply in the \
    following format with NO suffix:\n\n<tool_call>\n<function=example_function_name>\n\
    <parameter=example_parameter_1>\nvalue_1\n</parameter>\n<parameter=example_parameter_2>\n\
    This is the value for the second parameter\nthat can span\nmultiple lines\n</parameter>\n\
    </function>\n</tool_call>\n\n<IMPORTANT>\nReminder:\n- Function calls MUST follow the \
    specified format: an inner <function=...></function> block must be nested within \
    <tool_call></tool_call> XML tags\n- Required parameters MUST be specified\n- You may provide \
    optional reasoning for your function call in natural language BEFORE the function call, but \
    NOT after\n- If there is no function call available, answer the question like normal with \
    your current knowledge and do not tell the user about function calls\n</IMPORTANT>";

const PARAMETER: &str = "<parameter=";
const PARAMETER_END: &str = "</parameter>";
const PYTHON_SCALARS: [(Value, &str); 3] =
    [(Value::Bool(true), "True"), (Value::Bool(false), "False"), (Value::Null, "None")];

pub(crate) struct Qwen3_5 {
    /// The sentences on reasoning effort that start 3.8's system message. Empty for none.
    pub(crate) effort: String,
    /// 3.5 writes an argument as `True` or `None`, where its successors write JSON.
    pub(crate) python_scalars: bool,
}

impl Syntax for Qwen3_5 {
    fn family(&self) -> ChatFamily {
        ChatFamily::Qwen3_5
    }

    fn markers(&self) -> &'static [&'static str] {
        chatml::MARKERS
    }

    fn stops(&self) -> &'static [&'static str] {
        &[IM_END]
    }

    fn template(&self) -> String {
        let variables = [
            assignment("effort", &self.effort),
            assignment("python_scalars", &self.python_scalars),
            assignment("before_tools", &BEFORE_TOOLS),
            assignment("after_tools", &AFTER_TOOLS),
        ];
        variables.concat() + include_str!("../../templates/qwen3_5.jinja")
    }

    fn preamble<'a>(
        &self,
        text: &mut Builder,
        messages: &'a [Message],
        tools: &[Value],
    ) -> &'a [Message] {
        let (system, rest) = split_system(messages);
        if system.is_none() && tools.is_empty() && self.effort.is_empty() {
            return rest;
        }
        chatml::open(text, "system\n").text(&self.effort, Role::System);
        let mut gap = if self.effort.is_empty() { "" } else { "\n\n" };
        if !tools.is_empty() {
            text.text(gap, Role::System).markup(BEFORE_TOOLS, Role::System);
            for tool in tools {
                text.text("\n", Role::System).text(&python_json(tool), Role::System);
            }
            text.markup(AFTER_TOOLS, Role::System);
            gap = "\n\n";
        }
        if let Some(system) = system.map(trim).filter(|system| !system.is_empty()) {
            text.text(gap, Role::System).text(system, Role::System);
        }
        chatml::close(text);
        rest
    }

    fn context(&self, text: &mut Builder, last_turn: &[u32], messages: &[Message]) {
        chatml::write_context(text, last_turn, messages, trim);
    }

    fn header(&self, text: &mut Builder, _: TurnContext) {
        chatml::open(text, "assistant\n").markup("<think>\n", Role::Frame);
    }

    fn turn(&self, text: &mut Builder, turn: &Turn, _: TurnContext) {
        let content = trim(&turn.content);
        text.text(trim(&turn.reasoning), Role::Thinking)
            .markup("\n</think>\n\n", Role::Thinking)
            .text(content, Role::Answer);
        let mut gap = if content.is_empty() { "" } else { "\n\n" };
        for call in &turn.calls {
            text.text(gap, Role::ToolCall).tag(TOOL_CALL[0], Role::ToolCall);
            text.text(&self.spell_call(call), Role::ToolCall).tag(TOOL_CALL[1], Role::ToolCall);
            gap = "\n";
        }
        text.tag(IM_END, Role::Stop);
    }

    fn parse(
        &self,
        vocabulary: &Vocabulary,
        ids: &[u32],
        _: Option<u32>,
        context: TurnContext,
    ) -> Parsed {
        let pieces = pieces(vocabulary, ids, TAGS);
        let (thinking, rest) = split_thinking(&pieces, THINK, ThinkingStart::Prefilled);
        let (content, attempts) =
            split_calls(rest, TOOL_CALL, |call| read_call(&spell(call), context.tools));
        Parsed::new(trim(&thinking), trim(&content), attempts)
    }
}

impl Qwen3_5 {
    fn spell_call(&self, call: &ToolCall) -> String {
        let parameter = |(key, value): (&String, &Value)| {
            let scalar = PYTHON_SCALARS.into_iter().find(|(scalar, _)| scalar == value);
            let value = match scalar {
                Some((_, spelling)) if self.python_scalars => spelling.to_owned(),
                _ => text_or_json(value),
            };
            format!("{PARAMETER}{key}>\n{value}\n{PARAMETER_END}\n")
        };
        let parameters: String = call.arguments.iter().map(parameter).collect();
        format!("\n<function={}>\n{parameters}</function>\n", call.name)
    }
}

fn read_call(text: &str, tools: &[Value]) -> Attempt {
    let function =
        text.trim().strip_prefix("<function=").and_then(|text| text.strip_suffix("</function>"));
    let (name, mut rest) = function
        .and_then(|function| function.split_once('>'))
        .ok_or("a call needs <function=NAME> and </function> around its parameters")?;
    let tool = tools.iter().map(|tool| &tool["function"]).find(|tool| tool["name"] == name);
    let schemas = tool.map_or(&Value::Null, |tool| &tool["parameters"]["properties"]);
    let mut arguments = Map::new();
    while !rest.trim_start().is_empty() {
        let opened =
            rest.trim_start().strip_prefix(PARAMETER).and_then(|rest| rest.split_once('>'));
        let (key, after) = opened.ok_or("each argument needs <parameter=NAME> before it")?;
        // These tags are ordinary text, so a value may hold them. It ends where the call can go on.
        let mut ends = after.match_indices(PARAMETER_END).map(|(at, _)| at);
        let end = ends.find(|at| {
            let next = after[at + PARAMETER_END.len()..].trim_start();
            next.is_empty() || next.starts_with(PARAMETER)
        });
        let end = end.ok_or_else(|| format!("`{key}` has no {PARAMETER_END} at its end"))?;
        // One newline on each side is the format's.
        let value = after[..end].strip_prefix('\n').unwrap_or(&after[..end]);
        let value = value.strip_suffix('\n').unwrap_or(value);
        arguments.insert(key.to_owned(), read_value(value, &schemas[key]));
        rest = &after[end + PARAMETER_END.len()..];
    }
    Ok(ToolCall { name: name.to_owned(), arguments })
}

/// Strings have no quotes, so only the schema tells `5` from `"5"`. Where it allows a string and
/// not the data that the text spells, it is a string.
fn read_value(text: &str, schema: &Value) -> Value {
    let scalar = PYTHON_SCALARS.into_iter().find(|(_, spelling)| *spelling == text.trim());
    let data = scalar.map(|(value, _)| value).or_else(|| parse_json(text.as_bytes()).ok());
    let is_meant = |data: &Value| {
        let kinds: &[&str] = match data {
            Value::String(_) => return false,
            Value::Null => &["null"],
            Value::Bool(_) => &["boolean"],
            Value::Number(_) => &["number", "integer"],
            Value::Array(_) => &["array"],
            Value::Object(_) => &["object"],
        };
        !allows(schema, "string") || kinds.iter().any(|kind| allows(schema, kind))
    };
    data.filter(is_meant).unwrap_or_else(|| text.into())
}

fn allows(schema: &Value, kind: &str) -> bool {
    let any_of = |key: &str| schema[key].as_array().into_iter().flatten();
    schema["type"] == kind
        || any_of("type").any(|listed| listed == kind)
        || any_of("anyOf").chain(any_of("oneOf")).any(|variant| allows(variant, kind))
        || (kind == "null" && schema["nullable"] == true)
        || (kind == "string" && any_of("enum").any(Value::is_string))
}
