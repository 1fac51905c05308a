//! Probes: short fixed conversations that are rendered both by a model's Jinja template and by one
//! of our formats, to find out what the template does and where the two differ.

use anyhow::Result;
use arc_data::traces::{Message, ToolCall, ToolResult, Turn};
use serde_json::{Map, Value, json};

use crate::family::ChatFamily;
use crate::format::ChatFormat;
use crate::model_template::ModelTemplate;
use crate::tokens::{Role, Tokens};

const SYSTEM_PROMPT: &str = "Be brief.";
const QUESTION: &str = "Is the door locked?";
const TOOL_DESCRIPTION: &str = "Looks at a thing.";

/// A reported difference quotes this many characters of each text.
const EXCERPT_LENGTH: usize = 60;
/// This many of the quoted characters come before the first character that differs.
const EXCERPT_LEAD: usize = 20;

/// Fails with the cause if the template cannot render one of the probes.
pub(crate) fn check_renders(template: &ModelTemplate) -> Result<(), String> {
    for probe in probes_for(template, true) {
        probe.render_with_template(template)?;
    }
    Ok(())
}

/// One description for each probe that `template` and `format` render differently. Each completes a
/// sentence that starts with "the template".
pub(crate) fn differences(template: &ModelTemplate, format: &ChatFormat) -> Vec<String> {
    // A ChatML template without tools defines neither tool calls nor thinking, so Qwen3's way of
    // writing them cannot contradict it.
    let is_qwen3 = format.family() == ChatFamily::Qwen3;
    if is_qwen3 && !supports_tools(template) && shares_syntax(template, format) {
        return Vec::new();
    }

    let probes = probes_for(template, format.family().has_thinking());
    probes.iter().filter_map(|probe| probe.difference(template, format)).collect()
}

/// Whether `template` writes a user message, and a tool call with its result, as `format` does.
/// All revisions of a family's template agree on these, and differ in wording and in thinking.
pub(crate) fn shares_syntax(template: &ModelTemplate, format: &ChatFormat) -> bool {
    writes_same_user_message(template, format)
        && (!supports_tools(template) || writes_same_tool_call(template, format))
}

fn writes_same_user_message(template: &ModelTemplate, format: &ChatFormat) -> bool {
    let probe = Probe::question();
    let Ok(tokens) = format.render_context(&[], &probe.messages) else {
        return false;
    };
    probe.template_text_contains(template, &format.decode(tokens.ids()))
}

fn writes_same_tool_call(template: &ModelTemplate, format: &ChatFormat) -> bool {
    let probe = Probe { add_generation_prompt: false, ..Probe::tool_call(false) };
    let Ok(tokens) = probe.render_with_format(format) else {
        return false;
    };
    let call_start = tokens.roles().iter().take_while(|role| **role != Role::ToolCall).count();
    probe.template_text_contains(template, &format.decode(&tokens.ids()[call_start..]))
}

/// Whether the template describes the tools that it is given. A template that fails when given
/// tools counts as supporting them.
pub(crate) fn supports_tools(template: &ModelTemplate) -> bool {
    match Probe::question_with_tool().render_with_template(template) {
        Ok(text) => text.contains(TOOL_DESCRIPTION),
        Err(_) => true,
    }
}

/// The ChatML system prompt that the template adds to a conversation without one. Empty for none.
pub(crate) fn default_system_prompt(template: &ModelTemplate) -> String {
    let text = Probe::question().render_with_template(template).unwrap_or_default();
    let after_header = text.strip_prefix("<|im_start|>system\n");
    match after_header.and_then(|rest| rest.split_once("<|im_end|>")) {
        Some((system_prompt, _)) => system_prompt.to_owned(),
        None => String::new(),
    }
}

/// No probe has a user message after a turn, because many templates then rewrite that turn.
fn probes_for(template: &ModelTemplate, with_thinking: bool) -> Vec<Probe> {
    let mut probes = vec![Probe::question(), Probe::answer(with_thinking)];
    if supports_tools(template) {
        probes.push(Probe::tool_call(with_thinking));
    }
    probes
}

struct Probe {
    messages: Vec<Message>,
    tools: Vec<Value>,
    add_generation_prompt: bool,
}

impl Probe {
    /// A user message alone.
    fn question() -> Self {
        let messages = vec![Message::User(QUESTION.into())];
        Self { messages, tools: Vec::new(), add_generation_prompt: true }
    }

    /// A system prompt, a tool schema and a user message.
    fn question_with_tool() -> Self {
        let properties = json!({
            "thing": {"type": "string", "description": "Its name."},
            "closely": {"type": "boolean", "description": "Whether to step up to it."},
        });
        let parameters = json!({"type": "object", "properties": properties, "required": ["thing"]});
        let function =
            json!({"name": "look", "description": TOOL_DESCRIPTION, "parameters": parameters});
        Self {
            messages: vec![Message::System(SYSTEM_PROMPT.into()), Message::User(QUESTION.into())],
            tools: vec![json!({"type": "function", "function": function})],
            add_generation_prompt: true,
        }
    }

    /// A system prompt, a user message and the assistant's answer.
    fn answer(with_thinking: bool) -> Self {
        let messages = vec![
            Message::System(SYSTEM_PROMPT.into()),
            Message::User(QUESTION.into()),
            assistant_turn(with_thinking, "It is.", Vec::new()),
        ];
        Self { messages, tools: Vec::new(), add_generation_prompt: false }
    }

    /// [`Self::question_with_tool`], followed by a call of the tool and its result.
    fn tool_call(with_thinking: bool) -> Self {
        let arguments =
            Map::from_iter([("thing".into(), "door".into()), ("closely".into(), true.into())]);
        let call = ToolCall { name: "look".into(), arguments };
        let result = ToolResult { content: "It has a bolt.".into(), is_error: false };

        let mut probe = Self::question_with_tool();
        probe.messages.push(assistant_turn(with_thinking, "", vec![call]));
        probe.messages.push(Message::Tool(result));
        probe
    }

    fn render_with_template(&self, template: &ModelTemplate) -> Result<String, String> {
        template.render(&self.messages, &self.tools, self.add_generation_prompt)
    }

    fn render_with_format(&self, format: &ChatFormat) -> Result<Tokens> {
        format.render_messages(&self.messages, &self.tools, self.add_generation_prompt)
    }

    /// Leading whitespace in `fragment` is ignored.
    fn template_text_contains(&self, template: &ModelTemplate, fragment: &str) -> bool {
        self.render_with_template(template).is_ok_and(|text| text.contains(fragment.trim_start()))
    }

    fn difference(&self, template: &ModelTemplate, format: &ChatFormat) -> Option<String> {
        let template_text = match self.render_with_template(template) {
            Ok(text) => text,
            Err(cause) => return Some(format!("cannot be run: {cause}")),
        };
        match self.render_with_format(format) {
            Ok(tokens) => first_difference(&template_text, &format.decode(tokens.ids())),
            Err(cause) => Some(format!("cannot be compared with it: {cause}")),
        }
    }
}

fn assistant_turn(with_thinking: bool, content: &str, calls: Vec<ToolCall>) -> Message {
    let reasoning = if with_thinking { "Let me see." } else { "" };
    Message::Assistant(Turn { reasoning: reasoning.into(), content: content.into(), calls })
}

/// Quotes both texts around the first character at which they differ.
fn first_difference(template_text: &str, our_text: &str) -> Option<String> {
    if template_text == our_text {
        return None;
    }
    let pairs = template_text.chars().zip(our_text.chars());
    let common_prefix = pairs.take_while(|(a, b)| a == b).count();
    let start = common_prefix.saturating_sub(EXCERPT_LEAD);
    let excerpt = |text: &str| text.chars().skip(start).take(EXCERPT_LENGTH).collect::<String>();
    Some(format!("has {:?} where we write {:?}", excerpt(template_text), excerpt(our_text)))
}
