//! Harmony, the format of GPT-OSS, as token ids. Servers have shipped renderers that cost the
//! model most of its ability, so we send ids. The vocabulary is built in.

use std::collections::VecDeque;

use arc_data::traces::{Conversation, Message, ToolCall, python_json};
use serde_json::Value;
use tiktoken_rs::o200k_harmony_singleton as vocabulary;

const RETURN: u32 = 200_002;
const CONSTRAIN: u32 = 200_003;
const CHANNEL: u32 = 200_005;
const START: u32 = 200_006;
const END: u32 = 200_007;
const MESSAGE: u32 = 200_008;
const CALL: u32 = 200_012;
pub(super) const STOP_IDS: [u32; 2] = [RETURN, CALL];

// The lines that the model was trained with.
const IDENTITY: &str =
    "You are ChatGPT, a large language model trained by OpenAI.\nKnowledge cutoff: 2024-06";
const CHANNELS: &str =
    "# Valid channels: analysis, commentary, final. Channel must be included for every message.";
const FUNCTIONS_CHANNEL: &str =
    "\nCalls to these tools must go to the commentary channel: 'functions'.";

/// A conversation up to where the assistant writes next. All its reasoning stays in.
/// With `builtin_python`, the tool `python` is the model's own, which takes plain code.
pub fn render(conversation: &Conversation, effort: &str, builtin_python: bool) -> Vec<u32> {
    let is_builtin = |name: &str| builtin_python && name == "python";
    let tools = conversation.tools.iter().map(|tool| &tool["function"]);
    let (builtin, functions): (Vec<_>, Vec<_>) =
        tools.partition(|tool| is_builtin(text(&tool["name"])));
    let mut out = Ids::default();

    let mut system = format!("{IDENTITY}\n\nReasoning: {effort}\n\n");
    let descriptions = builtin.iter().map(|tool| text(&tool["description"]));
    system.extend(descriptions.map(|text| format!("# Tools\n\n## python\n\n{text}\n\n")));
    system.extend([CHANNELS, if functions.is_empty() { "" } else { FUNCTIONS_CHANNEL }]);
    out.header("system", None).body(&system, END);

    let (mut developer, mut rest) = (Vec::new(), &conversation.messages[..]);
    if let [Message::System(instructions), after @ ..] = rest {
        developer.push(format!("# Instructions\n\n{instructions}"));
        rest = after;
    }
    if !functions.is_empty() {
        let types: String = functions.into_iter().map(declaration).collect();
        developer.push(format!(
            "# Tools\n\n## functions\n\nnamespace functions {{\n\n{types}}} // namespace functions"
        ));
    }
    if !developer.is_empty() {
        out.header("developer", None).body(&developer.join("\n\n"), END);
    }

    let mut unanswered: VecDeque<&ToolCall> = VecDeque::new();
    for message in rest {
        match message {
            Message::System(text) => out.header("developer", None).body(text, END),
            Message::User(text) => out.header("user", None).body(text, END),
            Message::Tool(result) => {
                let (author, channel) =
                    match unanswered.pop_front().map_or("python", |call| &call.name) {
                        name if is_builtin(name) => (name.to_owned(), "analysis"),
                        name => (format!("functions.{name}"), "commentary"),
                    };
                out.header(&format!("{author} to=assistant"), Some(channel))
                    .body(&result.content, END);
            }
            Message::Assistant(turn) => {
                let speech = if turn.calls.is_empty() { "final" } else { "commentary" };
                for (channel, text) in [("analysis", &turn.reasoning), (speech, &turn.content)] {
                    if !text.is_empty() {
                        out.header("assistant", Some(channel)).body(text, END);
                    }
                }
                for call in &turn.calls {
                    if is_builtin(&call.name) {
                        let code = call.arguments.get("code").map_or("", text);
                        out.header("assistant to=python", Some("analysis code")).body(code, CALL);
                    } else {
                        let recipient = format!("assistant to=functions.{}", call.name);
                        out.header(&recipient, Some("commentary "));
                        out.control(CONSTRAIN)
                            .text("json")
                            .body(&python_json(&call.arguments), CALL);
                    }
                }
                unanswered = turn.calls.iter().collect();
            }
        }
    }
    out.header("assistant", None);
    out.0
}

/// The text of ids, with control tokens spelled out. An id without a token gives none.
pub fn decode(ids: &[u32]) -> String {
    let bytes: Vec<u8> =
        ids.iter().flat_map(|&id| vocabulary().decode_bytes(&[id])).flatten().collect();
    String::from_utf8_lossy(&bytes).into_owned()
}

#[derive(Default)]
struct Ids(Vec<u32>);

impl Ids {
    fn control(&mut self, id: u32) -> &mut Self {
        self.0.push(id);
        self
    }

    /// Text never becomes a control token.
    fn text(&mut self, text: &str) -> &mut Self {
        self.0.extend(vocabulary().encode_ordinary(text));
        self
    }

    fn header(&mut self, author: &str, channel: Option<&str>) -> &mut Self {
        self.control(START).text(author);
        channel.into_iter().fold(self, |ids, channel| ids.control(CHANNEL).text(channel))
    }

    fn body(&mut self, text: &str, end: u32) {
        self.control(MESSAGE).text(text).control(end);
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// A function as TypeScript. An object or a union is declared as `any`.
fn declaration(function: &Value) -> String {
    let comment = |of: &Value| {
        text(&of["description"]).lines().map(|line| format!("// {line}\n")).collect::<String>()
    };
    let (name, schema) = (text(&function["name"]), &function["parameters"]);
    let Some(properties) = schema["properties"].as_object() else {
        return format!("{}type {name} = () => any;\n\n", comment(function));
    };
    let field = |(key, property): (&String, &Value)| {
        let is_required =
            schema["required"].as_array().is_some_and(|keys| keys.iter().any(|k| k == key));
        let default = property.get("default").map(|value| {
            format!(" // default: {}", value.as_str().map_or(value.to_string(), Into::into))
        });
        let mark = if is_required { "" } else { "?" };
        let (comment, kind) = (comment(property), type_of(property));
        format!("{comment}{key}{mark}: {kind},{}\n", default.unwrap_or_default())
    };
    let fields: String = properties.iter().map(field).collect();
    format!("{}type {name} = (_: {{\n{fields}}}) => any;\n\n", comment(function))
}

fn type_of(schema: &Value) -> String {
    match (text(&schema["type"]), schema["enum"].as_array()) {
        ("string", Some(choices)) => {
            choices.iter().map(Value::to_string).collect::<Vec<_>>().join(" | ")
        }
        ("array", _) => format!("{}[]", type_of(&schema["items"])),
        ("integer" | "number", _) => "number".to_owned(),
        (plain @ ("string" | "boolean"), _) => plain.to_owned(),
        _ => "any".to_owned(),
    }
}
