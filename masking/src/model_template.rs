//! Reads and runs the Jinja chat template that comes with a model. The template is used only to
//! recognise the model's chat format, never to render training data.

use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_data::files::{bad_input, read_json, read_text};
use arc_data::traces::{Message, ToolCall, Turn};
use serde_json::{Map, Value, json};

use crate::jinja::{DATE, Template};

/// Every tool call gets this id, so [`ModelTemplate::render`] allows only one call in a turn.
const CALL_ID: &str = "call00001";

pub(crate) struct ModelTemplate {
    /// The file that holds the template.
    pub(crate) path: PathBuf,
    pub(crate) source: String,
    /// A syntax error is kept until rendering, since it is only a warning if the user names a
    /// format.
    compiled: Result<Template, String>,
    /// `bos_token` and the like, which templates read as variables.
    special_tokens: Map<String, Value>,
}

impl ModelTemplate {
    /// The template of the model in `folder`, if it has one. As in transformers,
    /// `chat_template.jinja` takes precedence over the key in `tokenizer_config.json`.
    pub(crate) fn read(folder: &Path) -> Result<Option<Self>> {
        let config_path = folder.join("tokenizer_config.json");
        let config: Map<String, Value> =
            if config_path.exists() { read_json(&config_path)? } else { Map::new() };

        let jinja_path = folder.join("chat_template.jinja");
        if jinja_path.exists() {
            let source = read_text(&jinja_path)?;
            return Ok(Some(Self::new(jinja_path, source, &config)));
        }

        let Some(entry) = config.get("chat_template").filter(|entry| !entry.is_null()) else {
            return Ok(None);
        };
        let Some(source) = source_in_config_entry(entry) else {
            let message = format!("{} has no usable `chat_template`", config_path.display());
            let hint = "make it a string, or a list with a template named \"default\"";
            return Err(bad_input(message, hint));
        };
        Ok(Some(Self::new(config_path, source.to_owned(), &config)))
    }

    fn new(path: PathBuf, source: String, tokenizer_config: &Map<String, Value>) -> Self {
        let compiled = Template::compile(&source).map_err(|error| error.to_string());
        Self { path, source, compiled, special_tokens: special_tokens(tokenizer_config) }
    }

    /// Renders a conversation with thinking enabled, or says why the template fails.
    /// A turn may have at most one tool call.
    pub(crate) fn render(
        &self,
        messages: &[Message],
        tools: &[Value],
        add_generation_prompt: bool,
    ) -> Result<String, String> {
        let mut variables = Value::Object(self.special_tokens.clone());
        variables["messages"] = messages.iter().map(message_json).collect();
        variables["tools"] = if tools.is_empty() { Value::Null } else { tools.into() };
        variables["add_generation_prompt"] = add_generation_prompt.into();
        variables["enable_thinking"] = true.into();

        let text = self.compiled.as_ref()?.render(&variables).map_err(|error| error.to_string())?;
        // Harmony's date line is optional, and our format omits it.
        Ok(text.replace(&format!("\nCurrent date: {DATE}"), ""))
    }
}

/// The `chat_template` of a tokenizer config is a string, or a list of named templates.
fn source_in_config_entry(entry: &Value) -> Option<&str> {
    let named = |name: &str| {
        let template = entry.as_array()?.iter().find(|template| template["name"] == name)?;
        template["template"].as_str()
    };
    entry.as_str().or_else(|| named("tool_use")).or_else(|| named("default"))
}

/// The text of each `*_token` key, whose value is a string or an object with a `content`.
fn special_tokens(tokenizer_config: &Map<String, Value>) -> Map<String, Value> {
    let mut tokens = Map::new();
    for (key, token) in tokenizer_config {
        if key.ends_with("_token")
            && let Some(text) = token.as_str().or(token["content"].as_str())
        {
            tokens.insert(key.clone(), text.into());
        }
    }
    tokens
}

/// A message in the OpenAI form that templates expect.
fn message_json(message: &Message) -> Value {
    match message {
        Message::System(text) => json!({"role": "system", "content": text}),
        Message::User(text) => json!({"role": "user", "content": text}),
        Message::Tool(result) => {
            json!({"role": "tool", "tool_call_id": CALL_ID, "content": result.content})
        }
        Message::Assistant(turn) => turn_json(turn),
    }
}

/// Empty fields are left out, because templates test whether a key is defined.
fn turn_json(turn: &Turn) -> Value {
    let mut message = json!({"role": "assistant", "content": turn.content});
    if !turn.reasoning.is_empty() {
        // Templates differ in which of these two keys they read.
        message["reasoning_content"] = turn.reasoning.as_str().into();
        message["thinking"] = turn.reasoning.as_str().into();
    }
    if !turn.calls.is_empty() {
        message["tool_calls"] = turn.calls.iter().map(call_json).collect();
    }
    message
}

fn call_json(call: &ToolCall) -> Value {
    let function = json!({"name": call.name, "arguments": call.arguments});
    json!({"id": CALL_ID, "type": "function", "function": function})
}
