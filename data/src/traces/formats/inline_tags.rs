//! Extracts the thinking, tool calls and tool results that a source left as tags inside its text.

use std::borrow::Cow;

use serde_json::Value;

use super::assembler::Assembler;
use super::calls::read_tagged_call;
use super::xml_calls::is_xml_call;
use crate::traces::conversation::ToolCall;
use crate::traces::trace::{Format, Note, Rejection};

/// The pairs of tags that may enclose thinking at the start of a text.
const THINKING_TAGS: [(&str, &str); 3] =
    [("<think>", "</think>"), ("<thinking>", "</thinking>"), ("<thought>", "</thought>")];

/// Splits an assistant's text into `(thinking, rest)`. `has_reasoning` says whether the turn
/// already has thinking from a separate field.
pub(super) fn split_thinking<'a>(
    assembler: &mut Assembler,
    text: &'a str,
    has_reasoning: bool,
) -> (&'a str, &'a str) {
    for (open, close) in THINKING_TAGS {
        let Some(inside) = text.trim_start().strip_prefix(open) else { continue };
        let Some((thinking, rest)) = inside.split_once(close) else {
            assembler.mark_cut_off(format!("a turn's {open} is never closed"));
            return (inside.trim_matches('\n'), "");
        };
        return (thinking.trim_matches('\n'), rest.trim_start_matches('\n'));
    }

    // If the chat template opens the block, the server returns only the closing tag.
    let Some((before, after)) = text.split_once("</think>") else { return ("", text) };
    let thinking = before.trim_matches('\n');
    let rest = after.trim_start_matches('\n');
    if !has_reasoning && !before.contains("<think>") {
        return (thinking, rest);
    }

    // In the remaining cases, a tag in the middle of a line is only mentioned.
    let tag_starts_line = before.is_empty() || before.ends_with('\n');
    if !tag_starts_line {
        return ("", text);
    }
    if !has_reasoning {
        // The block opened in the middle of the text. The text before the block is thinking too.
        return (thinking, rest);
    }

    // The stray tag ends more thinking, unless that would leave the turn without its answer.
    assembler.note(Note::StrayThinkTag);
    if after.trim().is_empty() { ("", thinking) } else { (thinking, rest) }
}

/// A reasoning field without the tags that some sources leave around it.
pub(super) fn without_think_tags(reasoning: &str) -> &str {
    let reasoning = reasoning.trim_start().strip_prefix("<think>").unwrap_or(reasoning);
    reasoning.trim_end().strip_suffix("</think>").unwrap_or(reasoning)
}

/// Takes the `<tool_call>` blocks out of a text. Returns the remaining text and the calls.
pub(super) fn split_calls(
    assembler: &mut Assembler,
    text: &str,
) -> Result<(String, Vec<ToolCall>), Rejection> {
    let mut content = String::new();
    let mut calls = Vec::new();
    let mut remaining = text;
    while let Some((before, after)) = remaining.split_once("<tool_call>") {
        // A tag that is followed by neither JSON nor an XML call is only mentioned.
        let payload = after.trim_start().trim_start_matches("\\n");
        if !payload.starts_with(['{', '[']) && !is_xml_call(payload) {
            content += before;
            content += "<tool_call>";
            remaining = after;
            continue;
        }

        if let Some((call_text, rest)) = after.split_once("</tool_call>") {
            calls.push(read_tagged_call(assembler, call_text)?);
            remaining = rest;
        } else {
            // A server that stops at the closing tag leaves the tag out, so the call may be
            // complete.
            let call = read_tagged_call(assembler, after)
                .map_err(|_| Rejection::cut_off("a turn ends inside a tool call"))?;
            calls.push(call);
            remaining = "";
        }
        content += before.trim_end_matches('\n');
        assembler.saw_format(Format::Hermes);
    }

    // White space after the last call is dropped.
    if calls.is_empty() || !remaining.trim().is_empty() {
        content += remaining;
    }
    Ok((content, calls))
}

/// Wraps each bare `<function=NAME>` block in `<tool_call>` tags. OpenHands has models without
/// native tool calling write such blocks. Only a declared tool counts, and only if it is called at
/// the start of a line.
pub(super) fn with_bare_calls_tagged<'a>(text: &'a str, tools: &[Value]) -> Cow<'a, str> {
    let opening_tags: Vec<String> = tools
        .iter()
        .filter_map(|tool| tool["function"]["name"].as_str())
        .map(|name| format!("<function={name}>"))
        .filter(|tag| text.lines().any(|line| line.starts_with(tag)))
        .collect();
    if opening_tags.is_empty() || text.contains("<tool_call>") {
        return Cow::Borrowed(text);
    }

    let mut tagged = text.replace("</function>", "</function></tool_call>");
    for tag in &opening_tags {
        tagged = tagged.replace(tag, &format!("<tool_call>{tag}"));
    }
    Cow::Owned(tagged)
}

/// Reads `(tool name, result)` from the user message in which OpenHands reports a tool's result to
/// a model without native tool calling.
pub(super) fn split_execution_result(text: &str) -> Option<(&str, &str)> {
    text.strip_prefix("EXECUTION RESULT of [")?.split_once("]:\n")
}

/// The results in a text that consists of `<tool_response>` blocks. `None` if the text has anything
/// else.
pub(super) fn split_results(text: &str) -> Option<Vec<&str>> {
    let without_last_tag = text.trim().strip_suffix("</tool_response>")?;
    let mut results = Vec::new();
    for block in without_last_tag.split("</tool_response>") {
        let result = block.trim_start().strip_prefix("<tool_response>")?;
        results.push(result.trim_matches('\n'));
    }
    Some(results)
}
