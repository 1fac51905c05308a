//! Qwen3.5 to 3.8: ChatML whose prompt opens the thinking block, with calls in XML.

use arc_data::traces::{Message, ToolCall, Turn, Untyped, python_json};
use serde_json::Value;

use super::chatml::{self, IM_END, TAGS, THINK, TOOL_CALL};
use super::{Syntax, TurnContext, split_system};
use crate::family::ChatFamily;
use crate::jinja::{assignment, text_or_json, trim};
use crate::parse::{Parsed, ThinkingStart, pieces, spell, split_calls, split_thinking};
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
        let (content, attempts) = split_calls(rest, TOOL_CALL, |call| {
            ToolCall::from_xml_text(&spell(call), context.tools, Untyped::Data)
        });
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
