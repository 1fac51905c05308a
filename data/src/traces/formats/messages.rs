//! Reads one element of a list of messages: a chat message in any dialect, or a Responses item.

use serde_json::Value;

use super::assembler::{Assembler, CallReference};
use super::blocks::{Block, find_reasoning, plain_text, read_blocks};
use super::calls::add_calls;
use super::columns::messages_from_pair;
use super::endings::cut_off_sign;
use super::fields::{field, text_field};
use super::harmony::{is_harmony, read_completion};
use super::inline_tags::{
    split_calls, split_execution_result, split_results, split_thinking, with_bare_calls_tagged,
    without_think_tags,
};
use super::media::check_no_media_field;
use super::python_literal::unpacked;
use super::responses_items::read_item;
use super::tools::{extract_from_prompt, find_tools};
use super::training_flags::check_turn_flags;
use crate::traces::conversation::{Message, ToolResult};
use crate::traces::trace::{Format, Rejection};

/// OpenAI's and ShareGPT's keys for a message's role.
pub(super) const ROLE_KEYS: [&str; 2] = ["role", "from"];
const REASONING_KEYS: [&str; 3] = ["reasoning_content", "reasoning", "thinking"];

pub(super) fn read_message(assembler: &mut Assembler, message: &Value) -> Result<(), Rejection> {
    let Some(role) = text_field(message, &ROLE_KEYS) else {
        let Some([query, reply]) = messages_from_pair(message) else {
            return read_item(assembler, message);
        };
        read_message(assembler, &query)?;
        return read_message(assembler, &reply);
    };
    check_no_media_field(message)?;
    if message.get("role").is_none() {
        assembler.saw_format(Format::ShareGpt);
    }

    let content = field(message, &["content", "value", "refusal"]).unwrap_or(&Value::Null);
    match role.trim().to_lowercase().as_str() {
        "system" | "developer" => {
            if assembler.tools.is_empty() {
                assembler.tools = find_tools(&[message])?;
            }
            read_system(assembler, content)
        }
        "user" | "human" => read_user(assembler, content),
        "assistant" | "gpt" | "model" | "ai" | "bot" => read_assistant(assembler, message, content),
        "function_call" | "tool_call" => read_call_message(assembler, message, content),
        "tool" | "function" | "observation" | "ipython" | "tool_response" => {
            read_tool_result(assembler, message, content)
        }
        other => Err(Rejection::broken(format!("unknown role `{other}`"))),
    }
}

/// Adds a system prompt, without the tool schemas that may be written into its text.
pub(super) fn read_system(assembler: &mut Assembler, content: &Value) -> Result<(), Rejection> {
    let mut text = plain_text(assembler, content)?;

    // If the record also has schemas in a separate field, the schemas in the prompt are known to be
    // a copy only in ShareGPT data. In other data they stay in the prompt.
    let may_extract_tools = !assembler.is_own_format
        && (assembler.tools.is_empty() || assembler.format >= Format::ShareGpt);
    if may_extract_tools && let Some((remaining_text, tools)) = extract_from_prompt(&text) {
        if assembler.tools.is_empty() {
            assembler.tools = tools;
        }
        if remaining_text.is_empty() {
            return Ok(());
        }
        text = remaining_text;
    }
    assembler.add_message(Message::System(text))
}

/// Reads a user message. Several formats deliver tool results in such a message.
fn read_user(assembler: &mut Assembler, content: &Value) -> Result<(), Rejection> {
    let mut texts = Vec::new();
    let mut has_result_blocks = false;
    for block in read_blocks(assembler, content)? {
        match block {
            Block::Text(text) => texts.push(text),
            Block::Result(reference, result) => {
                assembler.add_result(reference, result);
                has_result_blocks = true;
            }
            Block::Reasoning(_) | Block::Calls(_) => {
                return Err(Rejection::broken("a user message holds thinking or a tool call"));
            }
        }
    }
    let text = texts.join("\n");

    if assembler.awaits_result()
        && !assembler.is_own_format
        && let Some((tool, output)) = split_execution_result(&text)
    {
        let result = ToolResult { content: output.to_owned(), is_error: false };
        assembler.add_result(CallReference { id: None, name: Some(tool) }, result);
        return Ok(());
    }
    if (has_result_blocks && text.is_empty()) || add_tagged_results(assembler, &text) {
        return Ok(());
    }
    assembler.add_message(Message::User(text))
}

fn read_tool_result(
    assembler: &mut Assembler,
    message: &Value,
    content: &Value,
) -> Result<(), Rejection> {
    let text = plain_text(assembler, content)?;
    if add_tagged_results(assembler, &text) {
        return Ok(());
    }

    let reference = CallReference {
        id: text_field(message, &["tool_call_id", "call_id"]),
        name: text_field(message, &["name"]),
    };
    let result = ToolResult { content: text, is_error: message["is_error"] == true };
    assembler.add_result(reference, result);
    Ok(())
}

/// If `text` consists of `<tool_response>` blocks, adds each block as a result and returns true.
///
/// The tags are unwrapped only in the formats that write calls as tags too. In any other format
/// they are part of the content.
fn add_tagged_results(assembler: &mut Assembler, text: &str) -> bool {
    if assembler.format < Format::ShareGpt {
        return false;
    }
    let Some(outputs) = split_results(text) else { return false };
    for output in outputs {
        let result = ToolResult { content: output.to_owned(), is_error: false };
        assembler.add_result(CallReference::default(), result);
    }
    true
}

/// Reads a message whose role says that it is a tool call. Thinking may come before the call.
fn read_call_message(
    assembler: &mut Assembler,
    message: &Value,
    content: &Value,
) -> Result<(), Rejection> {
    check_turn_flags(assembler, message)?;
    let Some(text) = content.as_str() else { return add_calls(assembler, content) };

    let (thinking, calls) = split_thinking(assembler, text, true);
    let is_json = calls.trim_start().starts_with(['{', '[']);
    if !is_json && calls.contains("<tool_call>") {
        return read_assistant_text(assembler, text, false);
    }
    assembler.add_reasoning(thinking)?;
    add_calls(assembler, &calls.into())
}

fn read_assistant(
    assembler: &mut Assembler,
    message: &Value,
    content: &Value,
) -> Result<(), Rejection> {
    check_turn_flags(assembler, message)?;
    assembler.mark_cut_off(cut_off_sign(message));
    let calls = field(message, &["tool_calls", "function_call"])
        .map(unpacked)
        .filter(|calls| !is_empty_list_or_text(calls));

    if assembler.is_own_format
        && let Value::String(reasoning) = &message["reasoning_content"]
        && let Value::String(content) = content
    {
        // The text of arc-train's own format is copied exactly, with any tags and white space.
        assembler.start_turn()?;
        if let Some(turn) = assembler.open_turn() {
            turn.reasoning.clone_from(reasoning);
            turn.content.clone_from(content);
        }
    } else {
        read_foreign_turn(assembler, message, content, calls.is_some())?;
    }

    if let Some(calls) = calls {
        add_calls(assembler, &calls)?;
    }
    Ok(())
}

fn is_empty_list_or_text(value: &Value) -> bool {
    value.as_array().is_some_and(Vec::is_empty) || value == ""
}

/// Reads the thinking and the content of an assistant message that arc-train did not write.
fn read_foreign_turn(
    assembler: &mut Assembler,
    message: &Value,
    content: &Value,
    has_calls_field: bool,
) -> Result<(), Rejection> {
    let mut blocks = read_blocks(assembler, content)?;
    if let Some(reasoning) = find_reasoning(assembler, message, &REASONING_KEYS) {
        blocks.insert(0, Block::Reasoning(reasoning));
    }
    let has_structured_calls =
        has_calls_field || blocks.iter().any(|block| matches!(block, Block::Calls(_)));

    let starts_with_result = matches!(blocks.first(), Some(Block::Result(..)));
    if !continues_open_turn(assembler, &blocks) && !starts_with_result {
        assembler.start_turn()?;
    }

    // Adjacent text blocks are read as one text, because citations cut sentences into several
    // blocks.
    let mut text = String::new();
    for block in blocks {
        if let Block::Text(more_text) = &block {
            text += more_text;
            continue;
        }
        read_assistant_text(assembler, &std::mem::take(&mut text), has_structured_calls)?;
        match block {
            Block::Reasoning(reasoning) => {
                assembler.add_reasoning(without_think_tags(&reasoning))?;
            }
            Block::Calls(calls) => add_calls(assembler, calls)?,
            Block::Result(reference, result) => assembler.add_result(reference, result),
            Block::Text(_) => {}
        }
    }
    read_assistant_text(assembler, &text, has_structured_calls)
}

/// Sources may split one turn over several messages, and the Responses API always does. Outside
/// that API, a message with text starts a new turn if the open turn already has content or a call.
fn continues_open_turn(assembler: &mut Assembler, blocks: &[Block]) -> bool {
    let is_responses_api = assembler.format == Format::Responses;
    let Some(turn) = assembler.open_turn() else { return false };

    let turn_has_only_thinking = turn.content.is_empty() && turn.calls.is_empty();
    let message_has_text = blocks.iter().any(|block| match block {
        Block::Text(text) | Block::Reasoning(text) => !text.trim().is_empty(),
        Block::Calls(_) | Block::Result(..) => false,
    });
    is_responses_api || turn_has_only_thinking || !message_has_text
}

/// Reads an assistant's text, which may hold thinking and calls in tags. If the message has calls
/// in a field or a block, anything in the text that looks like a call stays text.
fn read_assistant_text(
    assembler: &mut Assembler,
    text: &str,
    has_structured_calls: bool,
) -> Result<(), Rejection> {
    if text.is_empty() {
        return Ok(());
    }
    // A server without a Harmony parser leaves GPT-OSS's markers in the content.
    if is_harmony(text) && !has_structured_calls {
        return read_completion(assembler, text);
    }

    let has_reasoning = assembler.open_turn().is_some_and(|turn| !turn.reasoning.is_empty());
    let (thinking, rest) = split_thinking(assembler, text, has_reasoning);
    let repeats_reasoning_field =
        assembler.open_turn().is_some_and(|turn| turn.reasoning.trim() == thinking.trim());
    if !repeats_reasoning_field {
        assembler.add_reasoning(thinking)?;
    }

    if has_structured_calls {
        return assembler.add_content(rest);
    }
    let tagged = with_bare_calls_tagged(rest, &assembler.tools);
    let (content, calls) = split_calls(assembler, &tagged)?;
    assembler.add_content(&content)?;
    for call in calls {
        assembler.add_call(None, call)?;
    }
    Ok(())
}
