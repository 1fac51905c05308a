//! Renders a conversation in Harmony, the chat format of GPT-OSS, as token ids.
//!
//! We send ids because servers have shipped renderers that cost the model most of its ability. The
//! vocabulary is built in. A Harmony message has the form
//! `<|start|>author<|channel|>channel<|message|>text<|end|>`, in which the channel is optional.

mod typescript;

use std::collections::VecDeque;

use arc_data::traces::{Conversation, Message, ToolCall, Turn, python_json};
use serde_json::Value;
use tiktoken_rs::o200k_harmony_singleton as vocabulary;

// The ids of the control tokens `<|return|>`, `<|constrain|>` and so on.
const RETURN: u32 = 200_002;
const CONSTRAIN: u32 = 200_003;
const CHANNEL: u32 = 200_005;
const START: u32 = 200_006;
const END: u32 = 200_007;
const MESSAGE: u32 = 200_008;
const CALL: u32 = 200_012;
/// A turn ends with a final answer or with a tool call.
pub(super) const STOP_IDS: [u32; 2] = [RETURN, CALL];

// The lines of the system message that the model was trained with.
const IDENTITY: &str =
    "You are ChatGPT, a large language model trained by OpenAI.\nKnowledge cutoff: 2024-06";
const CHANNELS: &str =
    "# Valid channels: analysis, commentary, final. Channel must be included for every message.";
const FUNCTIONS_CHANNEL: &str =
    "\nCalls to these tools must go to the commentary channel: 'functions'.";

/// The prompt for the assistant's next turn. All earlier reasoning stays in the prompt.
///
/// With `builtin_python`, the tool `python` is offered as the model's built-in tool, which takes
/// plain code. Every other tool is a function, which takes JSON.
pub fn render(conversation: &Conversation, effort: &str, builtin_python: bool) -> Vec<u32> {
    let mut prompt = Prompt { ids: Vec::new(), builtin_python };
    let schemas = conversation.tools.iter().map(|tool| &tool["function"]);
    let (builtin_tools, functions): (Vec<_>, Vec<_>) =
        schemas.partition(|schema| prompt.is_builtin(schema["name"].as_str().unwrap_or_default()));
    prompt.system_message(effort, &builtin_tools, !functions.is_empty());

    // What other formats call the system prompt is the developer message in Harmony.
    let mut messages = &conversation.messages[..];
    let mut instructions = None;
    if let [Message::System(text), rest @ ..] = messages {
        instructions = Some(text.as_str());
        messages = rest;
    }
    prompt.developer_message(instructions, &functions);

    // Tool results come in the order of their calls.
    let mut unanswered: VecDeque<&ToolCall> = VecDeque::new();
    for message in messages {
        match message {
            Message::System(text) => prompt.header("developer", None).body(text, END),
            Message::User(text) => prompt.header("user", None).body(text, END),
            Message::Tool(result) => {
                let tool = unanswered.pop_front().map_or("python", |call| &call.name);
                prompt.tool_result(tool, &result.content);
            }
            Message::Assistant(turn) => {
                prompt.assistant_turn(turn);
                unanswered = turn.calls.iter().collect();
            }
        }
    }

    prompt.header("assistant", None);
    prompt.ids
}

/// The text of `ids`, with the control tokens spelled out. Ids outside the vocabulary are skipped.
pub fn decode(ids: &[u32]) -> String {
    let mut bytes = Vec::new();
    for &id in ids {
        if let Ok(token) = vocabulary().decode_bytes(&[id]) {
            bytes.extend(token);
        }
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

/// A prompt under construction. Each method appends to it.
struct Prompt {
    ids: Vec<u32>,
    builtin_python: bool,
}

impl Prompt {
    fn is_builtin(&self, tool: &str) -> bool {
        self.builtin_python && tool == "python"
    }

    fn system_message(&mut self, effort: &str, builtin_tools: &[&Value], has_functions: bool) {
        let mut text = format!("{IDENTITY}\n\nReasoning: {effort}\n\n");
        for tool in builtin_tools {
            let description = tool["description"].as_str().unwrap_or_default();
            text += &format!("# Tools\n\n## python\n\n{description}\n\n");
        }
        text += CHANNELS;
        if has_functions {
            text += FUNCTIONS_CHANNEL;
        }
        self.header("system", None).body(&text, END);
    }

    /// Appends nothing if there are neither instructions nor functions.
    fn developer_message(&mut self, instructions: Option<&str>, functions: &[&Value]) {
        let mut sections = Vec::new();
        if let Some(instructions) = instructions {
            sections.push(format!("# Instructions\n\n{instructions}"));
        }
        if !functions.is_empty() {
            sections
                .push(format!("# Tools\n\n## functions\n\n{}", typescript::namespace(functions)));
        }

        if !sections.is_empty() {
            self.header("developer", None).body(&sections.join("\n\n"), END);
        }
    }

    fn assistant_turn(&mut self, turn: &Turn) {
        if !turn.reasoning.is_empty() {
            self.header("assistant", Some("analysis")).body(&turn.reasoning, END);
        }
        if !turn.content.is_empty() {
            let channel = if turn.calls.is_empty() { "final" } else { "commentary" };
            self.header("assistant", Some(channel)).body(&turn.content, END);
        }
        for call in &turn.calls {
            self.tool_call(call);
        }
    }

    fn tool_call(&mut self, call: &ToolCall) {
        if self.is_builtin(&call.name) {
            let code = call.arguments.get("code").and_then(Value::as_str).unwrap_or_default();
            self.header("assistant to=python", Some("analysis code")).body(code, CALL);
        } else {
            self.header(&format!("assistant to=functions.{}", call.name), Some("commentary "));
            self.control(CONSTRAIN).text("json");
            self.body(&python_json(&call.arguments), CALL);
        }
    }

    fn tool_result(&mut self, tool: &str, result: &str) {
        if self.is_builtin(tool) {
            self.header(&format!("{tool} to=assistant"), Some("analysis"));
        } else {
            self.header(&format!("functions.{tool} to=assistant"), Some("commentary"));
        }
        self.body(result, END);
    }

    fn header(&mut self, author: &str, channel: Option<&str>) -> &mut Self {
        self.control(START).text(author);
        if let Some(channel) = channel {
            self.control(CHANNEL).text(channel);
        }
        self
    }

    fn body(&mut self, text: &str, end_id: u32) {
        self.control(MESSAGE).text(text).control(end_id);
    }

    fn control(&mut self, id: u32) -> &mut Self {
        self.ids.push(id);
        self
    }

    /// Text that spells a control token is encoded as ordinary text.
    fn text(&mut self, text: &str) -> &mut Self {
        self.ids.extend(vocabulary().encode_ordinary(text));
        self
    }
}
