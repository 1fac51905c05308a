//! The format of each family, on small tokenizers that have its control tokens and its template.
#![allow(clippy::unwrap_used)]

mod hostile;
mod properties;
mod recognition;
mod sampled;
mod templates;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use arc_data::traces::{Conversation, Message, ToolCall, ToolResult, Turn};
use arc_masking::ChatFamily::{self, Gemma4, Harmony, Llama3, Qwen2_5, Qwen3, Qwen3_5};
use arc_masking::{ChatFormat, Tokens};
use serde_json::{Value, json};

const FAMILIES: [ChatFamily; 6] = [Qwen3, Qwen3_5, Qwen2_5, Llama3, Harmony, Gemma4];

static SCRATCH: LazyLock<PathBuf> =
    LazyLock::new(|| Path::new(env!("CARGO_TARGET_TMPDIR")).join("chat-families"));

/// trl's copies of the official templates.
static TEMPLATES: LazyLock<PathBuf> = LazyLock::new(|| {
    let _ = fs::remove_dir_all(&*SCRATCH);
    arc_testkit::family_tokenizers(&SCRATCH)
});

fn folder(family: ChatFamily) -> PathBuf {
    LazyLock::force(&TEMPLATES);
    SCRATCH.join(family.to_string())
}

fn format(family: ChatFamily) -> ChatFormat {
    ChatFormat::open(&folder(family), None).unwrap()
}

fn official(name: &str) -> String {
    fs::read_to_string(TEMPLATES.join(format!("{name}.jinja"))).unwrap()
}

/// A folder of the calling test's own, with the tokenizer of `family` and any template.
fn folder_with(family: ChatFamily, template: Option<&str>) -> tempfile::TempDir {
    let copy = tempfile::tempdir().unwrap();
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        fs::copy(folder(family).join(name), copy.path().join(name)).unwrap();
    }
    if let Some(template) = template {
        fs::write(copy.path().join("chat_template.jinja"), template).unwrap();
    }
    copy
}

fn tokenizer(family: ChatFamily) -> tokenizers::Tokenizer {
    tokenizers::Tokenizer::from_file(folder(family).join("tokenizer.json")).unwrap()
}

/// Builds the tokens piece by piece as an episode does, up to the header of a further turn.
fn played(format: &ChatFormat, conversation: &Conversation) -> Tokens {
    let Conversation { messages, tools, .. } = conversation;
    let context = |tokens: &Tokens, from, to| match from {
        0 => format.prompt(&messages[..to], tools).unwrap(),
        _ => format.replies(tokens, &messages[from..to]).unwrap(),
    };
    let (mut tokens, mut next) = (Tokens::default(), 0);
    for (at, message) in messages.iter().enumerate() {
        let Message::Assistant(turn) = message else { continue };
        tokens.append(context(&tokens, next, at));
        tokens.append(format.next_turn(&chat(&messages[..at], tools), turn).unwrap());
        next = at + 1;
    }
    tokens.append(context(&tokens, next, messages.len()));
    tokens
}

fn chat(messages: &[Message], tools: &[Value]) -> Conversation {
    Conversation { messages: messages.into(), tools: tools.into(), ..Conversation::default() }
}

fn user(text: &str) -> Message {
    Message::User(text.into())
}

fn result(text: &str) -> Message {
    Message::Tool(ToolResult { content: text.into(), is_error: false })
}

fn turn(reasoning: &str, content: &str, calls: &[ToolCall]) -> Message {
    let (reasoning, content) = (reasoning.into(), content.into());
    Message::Assistant(Turn { reasoning, content, calls: calls.into() })
}

fn call(name: &str, arguments: Value) -> ToolCall {
    ToolCall { name: name.into(), arguments: arguments.as_object().unwrap().clone() }
}

fn tool(name: &str, description: &str, properties: Value) -> Value {
    let required: Vec<_> = properties.as_object().unwrap().keys().take(1).collect();
    let parameters = json!({"type": "object", "properties": properties, "required": required});
    let function = json!({"name": name, "description": description, "parameters": parameters});
    json!({"type": "function", "function": function})
}
