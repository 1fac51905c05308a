//! The chat template that a model comes with.

use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_data::files::{bad_input, read_json, read_text};
use arc_data::traces::{Message, ToolCall};
use serde_json::{Map, Value, json};

use crate::jinja::{DATE, Template};

pub(crate) struct ModelTemplate {
    pub(crate) path: PathBuf,
    pub(crate) source: String,
    compiled: Result<Template, String>,
    /// `bos_token` and the like, which templates have as variables.
    special_tokens: Map<String, Value>,
}

impl ModelTemplate {
    /// As in transformers, `chat_template.jinja` goes before the key in `tokenizer_config.json`.
    pub(crate) fn read(folder: &Path) -> Result<Option<Self>> {
        let (file, config_path) =
            (folder.join("chat_template.jinja"), folder.join("tokenizer_config.json"));
        let config: Map<String, Value> =
            if config_path.exists() { read_json(&config_path)? } else { Map::new() };
        let (source, path) = match config.get("chat_template") {
            _ if file.exists() => (read_text(&file)?, file),
            None | Some(Value::Null) => return Ok(None),
            Some(entry) => {
                let source = source_in(entry).ok_or_else(|| {
                    let message =
                        format!("{} has no usable `chat_template`", config_path.display());
                    bad_input(
                        message,
                        "make it a text, or a list with a template named \"default\"",
                    )
                })?;
                (source.to_owned(), config_path)
            }
        };
        let tokens = config.iter().filter(|(key, _)| key.ends_with("_token"));
        let spelled = tokens.filter_map(|(key, token)| {
            Some((key.clone(), token.as_str().or(token["content"].as_str())?.into()))
        });
        let compiled = Template::compile(&source).map_err(|error| error.to_string());
        Ok(Some(Self { path, source, compiled, special_tokens: spelled.collect() }))
    }

    /// Its text with thinking turned on, or why it fails. A turn may have one call at most.
    pub(crate) fn render(
        &self,
        messages: &[Message],
        tools: &[Value],
        prompts: bool,
    ) -> Result<String, String> {
        let mut variables = Value::Object(self.special_tokens.clone());
        variables["messages"] = messages.iter().map(as_variable).collect();
        variables["tools"] = if tools.is_empty() { Value::Null } else { tools.into() };
        variables["add_generation_prompt"] = prompts.into();
        variables["enable_thinking"] = true.into();
        let text = self.compiled.as_ref()?.render(&variables).map_err(|error| error.to_string())?;
        // Harmony's date is optional, and our format gives none.
        Ok(text.replace(&format!("\nCurrent date: {DATE}"), ""))
    }
}

fn source_in(entry: &Value) -> Option<&str> {
    let named = |name: &str| {
        entry.as_array()?.iter().find(|template| template["name"] == name)?["template"].as_str()
    };
    entry.as_str().or_else(|| named("tool_use")).or_else(|| named("default"))
}

fn as_variable(message: &Message) -> Value {
    const CALL_ID: &str = "call00001";
    let call = |ToolCall { name, arguments }: &ToolCall| json!({"id": CALL_ID, "type": "function", "function": {"name": name, "arguments": arguments}});
    match message {
        Message::System(text) => json!({"role": "system", "content": text}),
        Message::User(text) => json!({"role": "user", "content": text}),
        Message::Tool(result) => {
            json!({"role": "tool", "tool_call_id": CALL_ID, "content": result.content})
        }
        Message::Assistant(turn) => {
            let mut message = json!({"role": "assistant", "content": turn.content});
            // Templates ask whether a key is there, and have two names for the thinking.
            if !turn.reasoning.is_empty() {
                message["reasoning_content"] = turn.reasoning.as_str().into();
                message["thinking"] = turn.reasoning.as_str().into();
            }
            if !turn.calls.is_empty() {
                message["tool_calls"] = turn.calls.iter().map(call).collect();
            }
            message
        }
    }
}
