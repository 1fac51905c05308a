//! Tests of every family's format, on small tokenizers that have the family's control tokens and
//! its official template. This file holds the fixtures that the test modules share.
#![allow(clippy::unwrap_used)]

mod exported;
mod hostile;
mod properties;
mod recognition;
mod reference;
mod sampled;
mod templates;

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use arc_data::traces::{Conversation, Message, ToolCall, ToolResult, Turn};
use arc_masking::ChatFamily::{self, Gemma4, Harmony, Llama3, Qwen2_5, Qwen3, Qwen3_5};
use arc_masking::{ChatFormat, Tokens};
use serde_json::{Value, json};

const FAMILIES: [ChatFamily; 6] = [Qwen3, Qwen3_5, Qwen2_5, Llama3, Harmony, Gemma4];

static SCRATCH: LazyLock<PathBuf> =
    LazyLock::new(|| Path::new(env!("CARGO_TARGET_TMPDIR")).join("chat-families"));

/// The folder with TRL's copies of the official templates. The first use also writes each family's
/// tokenizer below [`SCRATCH`].
static OFFICIAL_TEMPLATES: LazyLock<PathBuf> = LazyLock::new(|| {
    let _ = fs::remove_dir_all(&*SCRATCH);
    arc_testkit::family_tokenizers(&SCRATCH)
});

/// The shared folder with a family's tokenizer and official template. Tests must not change it.
fn model_folder(family: ChatFamily) -> PathBuf {
    LazyLock::force(&OFFICIAL_TEMPLATES);
    SCRATCH.join(family.to_string())
}

fn format(family: ChatFamily) -> ChatFormat {
    ChatFormat::open(&model_folder(family), None).unwrap()
}

fn official_template(name: &str) -> String {
    fs::read_to_string(OFFICIAL_TEMPLATES.join(format!("{name}.jinja"))).unwrap()
}

/// A private model folder with the tokenizer of `family`, and with `template` if one is given.
fn temporary_model(family: ChatFamily, template: Option<&str>) -> tempfile::TempDir {
    let copy = tempfile::tempdir().unwrap();
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        fs::copy(model_folder(family).join(name), copy.path().join(name)).unwrap();
    }
    if let Some(template) = template {
        fs::write(copy.path().join("chat_template.jinja"), template).unwrap();
    }
    copy
}

fn tokenizer(family: ChatFamily) -> tokenizers::Tokenizer {
    tokenizers::Tokenizer::from_file(model_folder(family).join("tokenizer.json")).unwrap()
}

/// Builds the tokens turn by turn as a rollout does, and ends with the header of the next turn.
fn build_as_episode(format: &ChatFormat, conversation: &Conversation) -> Tokens {
    let Conversation { messages, tools, .. } = conversation;
    let render_context = |so_far: &Tokens, start, end| {
        if start == 0 {
            format.prompt(&messages[..end], tools).unwrap()
        } else {
            format.replies(so_far, &messages[start..end]).unwrap()
        }
    };

    let mut tokens = Tokens::default();
    let mut context_start = 0;
    for (index, message) in messages.iter().enumerate() {
        let Message::Assistant(turn) = message else { continue };
        tokens.append(render_context(&tokens, context_start, index));
        tokens.append(format.next_turn(&chat(&messages[..index], tools), turn).unwrap());
        context_start = index + 1;
    }
    tokens.append(render_context(&tokens, context_start, messages.len()));
    tokens
}

/// The position of each run of trained tokens, which is one turn.
fn trained_spans(tokens: &Tokens) -> Vec<Range<usize>> {
    let mask: Vec<bool> = tokens.trained().collect();
    let mut spans = Vec::new();
    let mut start = 0;
    for run in mask.chunk_by(|a, b| a == b) {
        let end = start + run.len();
        if run[0] {
            spans.push(start..end);
        }
        start = end;
    }
    spans
}

fn chat(messages: &[Message], tools: &[Value]) -> Conversation {
    Conversation { messages: messages.into(), tools: tools.into(), ..Conversation::default() }
}

fn user(text: &str) -> Message {
    Message::User(text.into())
}

fn tool_result(text: &str) -> Message {
    Message::Tool(ToolResult { content: text.into(), is_error: false })
}

fn turn(reasoning: &str, content: &str, calls: &[ToolCall]) -> Message {
    Message::Assistant(Turn {
        reasoning: reasoning.into(),
        content: content.into(),
        calls: calls.into(),
    })
}

fn call(name: &str, arguments: Value) -> ToolCall {
    ToolCall { name: name.into(), arguments: arguments.as_object().unwrap().clone() }
}

/// A tool schema whose first property is required.
fn tool(name: &str, description: &str, properties: Value) -> Value {
    let required: Vec<_> = properties.as_object().unwrap().keys().take(1).collect();
    let parameters = json!({"type": "object", "properties": properties, "required": required});
    let function = json!({"name": name, "description": description, "parameters": parameters});
    json!({"type": "function", "function": function})
}
