//! The format of Qwen3.5 to 3.8: ChatML in which the generation prompt opens the `<think>` block,
//! and each tool call is XML inside `<tool_call>`.

use arc_data::traces::{Message, ToolCall, Turn, Untyped, python_json};
use serde_json::Value;

use super::chatml::{self, IM_END, TAGS, THINK, TOOL_CALL};
use super::{Syntax, TurnContext, split_system};
use crate::builder::TokenBuilder;
use crate::family::ChatFamily;
use crate::jinja::{assignment, text_or_json, trim};
use crate::parse::{
    Parsed, ThinkingStart, decode_pieces, join_pieces, split_calls, split_thinking,
};
use crate::tokens::Role;
use crate::vocabulary::Vocabulary;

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

pub(crate) struct Qwen3_5 {
    /// The sentences on reasoning effort that start Qwen3.8's system message. Empty for none.
    pub(crate) effort: String,
    /// Whether arguments are written as `True`, `False` and `None`, as Qwen3.5 does. Its successors
    /// write JSON.
    pub(crate) python_scalars: bool,
}

impl Syntax for Qwen3_5 {
    fn family(&self) -> ChatFamily {
        ChatFamily::Qwen3_5
    }

    fn required_tags(&self) -> &'static [&'static str] {
        chatml::REQUIRED_TAGS
    }

    fn stop_tags(&self) -> &'static [&'static str] {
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

    fn write_preamble<'a>(
        &self,
        out: &mut TokenBuilder,
        messages: &'a [Message],
        tools: &[Value],
    ) -> &'a [Message] {
        let (system, rest) = split_system(messages);
        if system.is_none() && tools.is_empty() && self.effort.is_empty() {
            return rest;
        }

        chatml::open_message(out, "system\n").text(&self.effort, Role::System);
        let mut separator = if self.effort.is_empty() { "" } else { "\n\n" };
        if !tools.is_empty() {
            out.text(separator, Role::System).markup(BEFORE_TOOLS, Role::System);
            for tool in tools {
                out.text("\n", Role::System).text(&python_json(tool), Role::System);
            }
            out.markup(AFTER_TOOLS, Role::System);
            separator = "\n\n";
        }
        if let Some(system) = system.map(trim).filter(|system| !system.is_empty()) {
            out.text(separator, Role::System).text(system, Role::System);
        }
        chatml::close_message(out);
        rest
    }

    fn write_context(&self, out: &mut TokenBuilder, last_turn: &[u32], messages: &[Message]) {
        chatml::write_context(out, last_turn, messages, trim);
    }

    fn write_header(&self, out: &mut TokenBuilder, _context: TurnContext) {
        chatml::open_message(out, "assistant\n").markup("<think>\n", Role::Frame);
    }

    fn write_turn(&self, out: &mut TokenBuilder, turn: &Turn, _context: TurnContext) {
        let content = trim(&turn.content);
        out.text(trim(&turn.reasoning), Role::Thinking)
            .markup("\n</think>\n\n", Role::Thinking)
            .text(content, Role::Answer);

        let mut separator = if content.is_empty() { "" } else { "\n\n" };
        for call in &turn.calls {
            out.text(separator, Role::ToolCall)
                .tag(TOOL_CALL.open, Role::ToolCall)
                .text(&self.call_xml(call), Role::ToolCall)
                .tag(TOOL_CALL.close, Role::ToolCall);
            separator = "\n";
        }
        out.tag(IM_END, Role::Stop);
    }

    fn parse_turn(
        &self,
        vocabulary: &Vocabulary,
        ids: &[u32],
        _stop_id: Option<u32>,
        context: TurnContext,
    ) -> Parsed {
        let pieces = decode_pieces(vocabulary, ids, TAGS);
        let (thinking, rest) = split_thinking(&pieces, THINK, ThinkingStart::Prefilled);
        let (content, attempts) = split_calls(rest, TOOL_CALL, |call| {
            ToolCall::from_xml_text(&join_pieces(call), context.tools, Untyped::Data)
        });
        Parsed::new(trim(&thinking), trim(&content), attempts)
    }
}

impl Qwen3_5 {
    /// The text between the `<tool_call>` tags.
    fn call_xml(&self, call: &ToolCall) -> String {
        let mut xml = format!("\n<function={}>\n", call.name);
        for (key, value) in &call.arguments {
            xml += &format!("<parameter={key}>\n{}\n</parameter>\n", self.argument_text(value));
        }
        xml + "</function>\n"
    }

    fn argument_text(&self, value: &Value) -> String {
        match value {
            Value::Bool(true) if self.python_scalars => "True".to_owned(),
            Value::Bool(false) if self.python_scalars => "False".to_owned(),
            Value::Null if self.python_scalars => "None".to_owned(),
            _ => text_or_json(value),
        }
    }
}
