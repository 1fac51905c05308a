//! Reads a message's content, which is plain text or a list of typed blocks in any provider's
//! dialect.

use serde_json::Value;

use super::assembler::{Assembler, CallReference, append_paragraph};
use super::fields::{field, one_or_many, text_field};
use super::media::check_block_is_not_media;
use crate::traces::conversation::ToolResult;
use crate::traces::python_json::python_json;
use crate::traces::trace::{Format, Note, Rejection};

/// The keys under which a message may hold its thinking as a list of parts.
const REASONING_LIST_KEYS: [&str; 2] = ["reasoning_details", "thinking_blocks"];

pub(super) enum Block<'a> {
    Text(String),
    Reasoning(String),
    /// One or more tool calls, which have not been read yet.
    Calls(&'a Value),
    Result(CallReference<'a>, ToolResult),
}

/// Classifies each block of `content`. Adds nothing to the conversation but notes and its format.
pub(super) fn read_blocks<'a>(
    assembler: &mut Assembler,
    content: &'a Value,
) -> Result<Vec<Block<'a>>, Rejection> {
    if content.is_null() {
        return Ok(Vec::new());
    }
    one_or_many(content).iter().map(|block| read_block(assembler, block)).collect()
}

fn read_block<'a>(assembler: &mut Assembler, block: &'a Value) -> Result<Block<'a>, Rejection> {
    if let Some(text) = text_of(block) {
        if block.get("value").is_some() {
            assembler.saw_format(Format::TypedBlocks);
        }
        return Ok(Block::Text(text));
    }

    let kind = type_of(block);
    check_block_is_not_media(block, &kind)?;
    match kind.as_str() {
        "reasoning" | "thinking" | "redacted_thinking" | "reasoning_text" => {
            Ok(Block::Reasoning(read_reasoning_block(assembler, block)))
        }
        "tool_call" | "function_call" => {
            Ok(Block::Calls(field(block, &["value"]).unwrap_or(block)))
        }
        // Anthropic runs some tools on its own servers, and their blocks' types have a prefix.
        _ if kind.ends_with("tool_use") => {
            assembler.saw_format(Format::Anthropic);
            Ok(Block::Calls(block))
        }
        _ if kind.ends_with("tool_result") => {
            let reference = CallReference { id: text_field(block, &["tool_use_id"]), name: None };
            let content = field(block, &["content", "value"]).unwrap_or(&Value::Null);
            let content = plain_text(assembler, content)?;
            Ok(Block::Result(
                reference,
                ToolResult { content, is_error: block["is_error"] == true },
            ))
        }
        _ => Err(Rejection::unsupported(format!("a block of the unknown type `{kind}`"))),
    }
}

fn read_reasoning_block(assembler: &mut Assembler, block: &Value) -> String {
    if block["redacted"] != true {
        let keys = ["thinking", "reasoning", "text", "value", "content", "summary"];
        return find_reasoning(assembler, block, &keys).unwrap_or_default();
    }

    // In a redacted block, Inspect has a signature or ciphertext in the place of the thinking, so
    // only the summary is readable. `find_reasoning` counts the loss itself if the block has a
    // signature.
    let summary = find_reasoning(assembler, block, &["summary"]);
    if summary.is_none() && block["signature"].is_null() {
        assembler.note(Note::EncryptedThinking);
    }
    summary.unwrap_or_default()
}

/// A block's `type` in lower case. Empty if the block has no type.
fn type_of(block: &Value) -> String {
    text_field(block, &["type"]).unwrap_or_default().to_lowercase()
}

/// The text of a scalar or of a text block. `None` for any other block.
fn text_of(block: &Value) -> Option<String> {
    match block {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(block.to_string()),
        _ if matches!(
            type_of(block).as_str(),
            "text" | "input_text" | "output_text" | "refusal"
        ) =>
        {
            let text = text_field(block, &["text", "value", "content", "refusal"]);
            Some(text.unwrap_or_default().to_owned())
        }
        _ => None,
    }
}

/// Turns content into the text that a model is shown. Data, such as a tool's result, becomes JSON.
pub(super) fn plain_text(assembler: &mut Assembler, content: &Value) -> Result<String, Rejection> {
    let is_block = |block: &Value| block["type"].is_string();
    let blocks = match content {
        Value::Null => return Ok(String::new()),
        Value::Array(blocks) if !blocks.is_empty() && blocks.iter().all(is_block) => blocks,
        other => return Ok(text_of(other).unwrap_or_else(|| python_json(other))),
    };

    let mut texts = Vec::new();
    for block in blocks {
        check_block_is_not_media(block, &type_of(block))?;
        if let Some(text) = text_of(block) {
            texts.push(text);
            continue;
        }
        let mut data = block.as_object().cloned().unwrap_or_default();
        if data.shift_remove("encrypted_content").is_some() {
            assembler.note(Note::EncryptedResult);
        }
        texts.push(python_json(&data));
    }
    Ok(texts.join("\n"))
}

/// The thinking under the first of `keys`, or else of [`REASONING_LIST_KEYS`], that has any. A key
/// may hold text or a list of parts. Thinking that is present only in encrypted form is noted as
/// lost.
pub(super) fn find_reasoning(
    assembler: &mut Assembler,
    holder: &Value,
    keys: &[&str],
) -> Option<String> {
    for key in keys.iter().chain(&REASONING_LIST_KEYS) {
        let mut reasoning = String::new();
        for part in one_or_many(&holder[key]) {
            let nested_text = text_field(part, &["text", "thinking", "summary", "content"]);
            append_paragraph(&mut reasoning, part.as_str().or(nested_text).unwrap_or_default());
        }
        if !reasoning.is_empty() {
            return Some(reasoning);
        }
    }

    let mut listed_parts = REASONING_LIST_KEYS.iter().flat_map(|key| one_or_many(&holder[key]));
    if is_encrypted(holder) || listed_parts.any(is_encrypted) {
        assembler.note(Note::EncryptedThinking);
    }
    None
}

fn is_encrypted(part: &Value) -> bool {
    let ciphertext = text_field(part, &["encrypted_content", "data", "signature"]);
    ciphertext.is_some_and(|ciphertext| !ciphertext.is_empty())
}
