//! A message's content: plain text, or a list of typed blocks in any provider's dialect.

use serde_json::Value;

use super::assembler::{Address, Assembler, join};
use super::fields::{field, text_field};
use crate::traces::conversation::ToolResult;
use crate::traces::python_json::python_json;
use crate::traces::trace::{Format, Note, Rejection};

const MEDIA: [&str; 5] = ["image", "audio", "video", "file", "document"];

pub(super) enum Block<'a> {
    Text(String),
    Reasoning(String),
    Calls(&'a Value),
    Result(Address<'a>, ToolResult),
}

pub(super) fn blocks<'a>(
    out: &mut Assembler,
    content: &'a Value,
) -> Result<Vec<Block<'a>>, Rejection> {
    let each = match content {
        Value::Null => &[],
        Value::Array(blocks) => blocks.as_slice(),
        single => std::slice::from_ref(single),
    };
    each.iter().map(|value| block(out, value)).collect()
}

fn block<'a>(out: &mut Assembler, block: &'a Value) -> Result<Block<'a>, Rejection> {
    if let Some(text) = text_of(block) {
        if block.get("value").is_some() {
            out.saw(Format::TypedBlocks);
        }
        return Ok(Block::Text(text));
    }
    let kind = kind_of(block)?;
    Ok(match kind.as_str() {
        "reasoning" | "thinking" | "redacted_thinking" | "reasoning_text" => {
            let keys = ["thinking", "reasoning", "text", "value", "content", "summary"];
            // Inspect then has a signature or ciphertext in the place of the thinking.
            let is_redacted = block["redacted"] == true;
            let text = reasoning_of(out, block, if is_redacted { &["summary"] } else { &keys });
            if is_redacted && text.is_none() && block.get("signature").is_none_or(Value::is_null) {
                out.note(Note::EncryptedThinking);
            }
            Block::Reasoning(text.unwrap_or_default())
        }
        "tool_call" | "function_call" => Block::Calls(field(block, &["value"]).unwrap_or(block)),
        // Anthropic's own servers run some tools, whose blocks have a prefix.
        _ if kind.ends_with("tool_use") => {
            out.saw(Format::Anthropic);
            Block::Calls(block)
        }
        _ if kind.ends_with("tool_result") => {
            let content = field(block, &["content", "value"]).unwrap_or(&Value::Null);
            let address = Address { id: text_field(block, &["tool_use_id"]), name: None };
            let is_error = block["is_error"] == true;
            Block::Result(address, ToolResult { content: plain_text(out, content)?, is_error })
        }
        _ => return Err(Rejection::unsupported(format!("a block of the unknown type `{kind}`"))),
    })
}

fn text_of(block: &Value) -> Option<String> {
    match block {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(block.to_string()),
        _ => {
            let kind = text_field(block, &["type"])?.to_lowercase();
            let is_text =
                matches!(kind.as_str(), "text" | "input_text" | "output_text" | "refusal");
            let text = text_field(block, &["text", "value", "content", "refusal"]);
            is_text.then(|| text.unwrap_or_default().to_owned())
        }
    }
}

/// Refuses what is not text: without its picture, a conversation would teach guessing.
fn kind_of(block: &Value) -> Result<String, Rejection> {
    let kind = text_field(block, &["type"]).unwrap_or_default().to_lowercase();
    let media = kind.trim_start_matches("input_").trim_end_matches("_url");
    let has_payload =
        field(block, &["source", "data", "file_id", "file_data", "value", &kind, "image_url"]);
    if MEDIA.contains(&media) && (has_payload.is_some() || media != "file") {
        return Err(Rejection::unsupported(format!(
            "it holds `{kind}` content, which is not text"
        )));
    }
    Ok(kind)
}

/// Content as the text that a model is shown. Data, such as a tool's result, becomes JSON.
pub(super) fn plain_text(out: &mut Assembler, content: &Value) -> Result<String, Rejection> {
    let is_block = |block: &Value| block["type"].is_string();
    let blocks = match content {
        Value::Null => return Ok(String::new()),
        Value::Array(blocks) if !blocks.is_empty() && blocks.iter().all(is_block) => blocks,
        other => return Ok(text_of(other).unwrap_or_else(|| python_json(other))),
    };
    let mut texts = Vec::new();
    for block in blocks {
        kind_of(block)?;
        texts.push(text_of(block).unwrap_or_else(|| {
            let mut data = block.as_object().cloned().unwrap_or_default();
            if data.shift_remove("encrypted_content").is_some() {
                out.note(Note::EncryptedResult);
            }
            python_json(&data)
        }));
    }
    Ok(texts.join("\n"))
}

/// The first of `keys` that holds thinking, as text or as a list of parts. Thinking that is only
/// there in encrypted form is counted as lost.
pub(super) fn reasoning_of(out: &mut Assembler, holder: &Value, keys: &[&str]) -> Option<String> {
    let lists = ["reasoning_details", "thinking_blocks"];
    let parts = |key: &&str| match &holder[key] {
        Value::Array(parts) => parts.as_slice(),
        single => std::slice::from_ref(single),
    };
    let found = keys.iter().chain(&lists).find_map(|key| {
        let mut text = String::new();
        for part in parts(key) {
            let inner = text_field(part, &["text", "thinking", "summary", "content"]);
            join(&mut text, part.as_str().or(inner).unwrap_or_default());
        }
        (!text.is_empty()).then_some(text)
    });
    let is_sealed = |part: &Value| {
        text_field(part, &["encrypted_content", "data", "signature"]).is_some_and(|s| !s.is_empty())
    };
    if found.is_none() && (is_sealed(holder) || lists.iter().flat_map(parts).any(is_sealed)) {
        out.note(Note::EncryptedThinking);
    }
    found
}
