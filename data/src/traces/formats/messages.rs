//! One element of a list of messages: a chat message in any dialect, or a Responses item.

use serde_json::Value;

use super::assembler::{Address, Assembler};
use super::blocks::{Block, blocks, plain_text, reasoning_of};
use super::calls::add_calls;
use super::endings::sign_of_cut;
use super::fields::{field, text_field};
use super::harmony::{is_harmony, read_completion};
use super::inline::{
    split_calls, split_execution_result, split_results, split_thinking, with_bare_calls_tagged,
    without_think_tags,
};
use super::items::read_item;
use super::layouts::from_pair;
use super::marks::{check_media, check_turn};
use super::python_literal::unpacked;
use super::tools::{extract_from_prompt, find_tools};
use crate::traces::conversation::{Message, ToolResult};
use crate::traces::trace::{Format, Rejection};

pub(super) const ROLE_KEYS: [&str; 2] = ["role", "from"];
const REASONING_KEYS: [&str; 3] = ["reasoning_content", "reasoning", "thinking"];

pub(super) fn read_message(out: &mut Assembler, message: &Value) -> Result<(), Rejection> {
    let Some(role) = text_field(message, &ROLE_KEYS) else {
        return match from_pair(message) {
            Some(pair) => pair.iter().try_for_each(|message| read_message(out, message)),
            None => read_item(out, message),
        };
    };
    check_media(message)?;
    if message.get("role").is_none() {
        out.saw(Format::ShareGpt);
    }
    let content = field(message, &["content", "value", "refusal"]).unwrap_or(&Value::Null);
    match role.trim().to_lowercase().as_str() {
        "system" | "developer" => {
            if out.tools.is_empty() {
                out.tools = find_tools(&[message])?;
            }
            read_system(out, content)
        }
        "user" | "human" => read_user(out, content),
        "assistant" | "gpt" | "model" | "ai" | "bot" => read_assistant(out, message, content),
        "function_call" | "tool_call" => {
            check_turn(out, message)?;
            let Some(text) = content.as_str() else { return add_calls(out, content) };
            let (thinking, calls) = split_thinking(out, text, true);
            if !calls.trim_start().starts_with(['{', '[']) && calls.contains("<tool_call>") {
                return read_text(out, text, false);
            }
            out.reasoning(thinking)?;
            add_calls(out, &calls.into())
        }
        "tool" | "function" | "observation" | "ipython" | "tool_response" => {
            let text = plain_text(out, content)?;
            let id = text_field(message, &["tool_call_id", "call_id"]);
            let address = Address { id, name: text_field(message, &["name"]) };
            if !add_tagged_results(out, &text) {
                let is_error = message["is_error"] == true;
                out.result(address, ToolResult { content: text, is_error });
            }
            Ok(())
        }
        other => Err(Rejection::broken(format!("unknown role `{other}`"))),
    }
}

pub(super) fn read_system(out: &mut Assembler, content: &Value) -> Result<(), Rejection> {
    let mut text = plain_text(out, content)?;
    // Beside schemas in a field of their own, only ShareGPT's are known to be a copy.
    let may_hold_tools = !out.verbatim && (out.tools.is_empty() || out.format >= Format::ShareGpt);
    if let Some((rest, tools)) = extract_from_prompt(&text).filter(|_| may_hold_tools) {
        if out.tools.is_empty() {
            out.tools = tools;
        }
        if rest.is_empty() {
            return Ok(());
        }
        text = rest;
    }
    out.push(Message::System(text))
}

fn read_user(out: &mut Assembler, content: &Value) -> Result<(), Rejection> {
    let mut texts = Vec::new();
    let mut has_results = false;
    for block in blocks(out, content)? {
        match block {
            Block::Text(text) => texts.push(text),
            Block::Result(address, result) => {
                out.result(address, result);
                has_results = true;
            }
            Block::Reasoning(_) | Block::Calls(_) => {
                return Err(Rejection::broken("a user message holds thinking or a tool call"));
            }
        }
    }
    let text = texts.join("\n");
    let has_call = out.open_turn().is_some_and(|turn| !turn.calls.is_empty());
    if let Some((name, result)) =
        split_execution_result(&text).filter(|_| has_call && !out.verbatim)
    {
        let result = ToolResult { content: result.to_owned(), is_error: false };
        out.result(Address { id: None, name: Some(name) }, result);
        return Ok(());
    }
    if (has_results && text.is_empty()) || add_tagged_results(out, &text) {
        return Ok(());
    }
    out.push(Message::User(text))
}

/// Tags in a result are only unwrapped where the calls were tags too. Elsewhere they are content.
fn add_tagged_results(out: &mut Assembler, text: &str) -> bool {
    let results = split_results(text).filter(|_| out.format >= Format::ShareGpt);
    for content in results.iter().flatten() {
        let result = ToolResult { content: (*content).to_owned(), is_error: false };
        out.result(Address::default(), result);
    }
    results.is_some()
}

fn read_assistant(out: &mut Assembler, message: &Value, content: &Value) -> Result<(), Rejection> {
    check_turn(out, message)?;
    out.cut_off(sign_of_cut(message));
    let calls = field(message, &["tool_calls", "function_call"]).map(unpacked);
    let calls =
        calls.filter(|calls| calls.as_array().is_none_or(|c| !c.is_empty()) && **calls != "");
    match (&message["reasoning_content"], content) {
        (Value::String(reasoning), Value::String(content)) if out.verbatim => {
            out.new_turn()?;
            if let Some(turn) = out.open_turn() {
                (turn.reasoning, turn.content) = (reasoning.clone(), content.clone());
            }
        }
        _ => read_foreign_turn(out, message, content, calls.is_some())?,
    }
    calls.map_or(Ok(()), |calls| add_calls(out, &calls))
}

fn read_foreign_turn(
    out: &mut Assembler,
    message: &Value,
    content: &Value,
    has_calls: bool,
) -> Result<(), Rejection> {
    let mut all = blocks(out, content)?;
    let reasoning = reasoning_of(out, message, &REASONING_KEYS);
    all.splice(..0, reasoning.map(Block::Reasoning));
    let has_calls = has_calls || all.iter().any(|block| matches!(block, Block::Calls(_)));

    // Sources split one turn over several messages, but two messages that both speak are two turns.
    let speaks = |block: &Block| match block {
        Block::Text(text) | Block::Reasoning(text) => !text.trim().is_empty(),
        _ => false,
    };
    let is_item = out.format == Format::Responses;
    let continues = out.open_turn().is_some_and(|turn| {
        is_item || !all.iter().any(speaks) || (turn.content.is_empty() && turn.calls.is_empty())
    });
    if !continues && !matches!(all.first(), Some(Block::Result(..))) {
        out.new_turn()?;
    }
    // Adjacent text blocks are one text: citations cut sentences into them.
    let mut text = String::new();
    for block in all {
        if let Block::Text(more) = &block {
            text += more;
            continue;
        }
        read_text(out, &std::mem::take(&mut text), has_calls)?;
        match block {
            Block::Reasoning(reasoning) => out.reasoning(without_think_tags(&reasoning))?,
            Block::Calls(calls) => add_calls(out, calls)?,
            Block::Result(address, result) => out.result(address, result),
            Block::Text(_) => {}
        }
    }
    read_text(out, &text, has_calls)
}

fn read_text(out: &mut Assembler, text: &str, has_calls: bool) -> Result<(), Rejection> {
    if text.is_empty() {
        return Ok(());
    }
    // A server without a parser for it leaves GPT-OSS's markers in the content.
    if is_harmony(text) && !has_calls {
        return read_completion(out, text);
    }
    let has_reasoning = out.open_turn().is_some_and(|turn| !turn.reasoning.is_empty());
    let (thinking, rest) = split_thinking(out, text, has_reasoning);
    if out.open_turn().is_none_or(|turn| turn.reasoning.trim() != thinking.trim()) {
        out.reasoning(thinking)?;
    }
    let (content, calls) = if has_calls {
        (rest.to_owned(), Vec::new())
    } else {
        split_calls(out, &with_bare_calls_tagged(rest, &out.tools))?
    };
    out.content(&content)?;
    calls.into_iter().try_for_each(|call| out.call(None, call))
}
