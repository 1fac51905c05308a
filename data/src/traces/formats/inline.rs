//! Thinking, calls and results that a source left as tags in its text.

use std::borrow::Cow;

use serde_json::Value;

use super::assembler::Assembler;
use super::calls::read_call_text;
use super::xml_calls::is_xml_call;
use crate::traces::conversation::ToolCall;
use crate::traces::trace::{Format, Note, Rejection};

/// Splits an assistant's text into thinking and the rest. `has_reasoning` says whether the turn
/// already has thinking from a field of its own.
pub(super) fn split_thinking<'a>(
    out: &mut Assembler,
    text: &'a str,
    has_reasoning: bool,
) -> (&'a str, &'a str) {
    for (open, close) in
        [("<think>", "</think>"), ("<thinking>", "</thinking>"), ("<thought>", "</thought>")]
    {
        if let Some(rest) = text.trim_start().strip_prefix(open) {
            let (thinking, rest) = rest.split_once(close).unwrap_or_else(|| {
                out.cut_off(format!("its {open} is never closed"));
                (rest, "")
            });
            return (thinking.trim_matches('\n'), rest.trim_start_matches('\n'));
        }
    }
    // Servers whose template opens the block return only its end.
    let Some((before, after)) = text.split_once("</think>") else { return ("", text) };
    let split = (before.trim_matches('\n'), after.trim_start_matches('\n'));
    let starts_line = before.is_empty() || before.ends_with('\n');
    if !has_reasoning && !before.contains("<think>") {
        split
    } else if !starts_line {
        ("", text)
    } else if !has_reasoning {
        // Thinking in the middle of the text: what came before it is thinking too.
        split
    } else {
        out.note(Note::StrayThinkTag);
        // The tag ends more thinking, unless that would leave the turn without its answer.
        if after.trim().is_empty() { ("", split.0) } else { split }
    }
}

/// A reasoning field without the tags that some sources leave around it.
pub(super) fn without_think_tags(reasoning: &str) -> &str {
    let opened = reasoning.trim_start().strip_prefix("<think>").unwrap_or(reasoning);
    opened.trim_end().strip_suffix("</think>").unwrap_or(opened)
}

/// Takes the `<tool_call>` blocks out of a text. A tag that opens no object is only mentioned.
pub(super) fn split_calls(
    out: &mut Assembler,
    text: &str,
) -> Result<(String, Vec<ToolCall>), Rejection> {
    let (mut content, mut calls, mut rest) = (String::new(), Vec::new(), text);
    while let Some((before, after)) = rest.split_once("<tool_call>") {
        let start = after.trim_start().trim_start_matches("\\n");
        if !start.starts_with(['{', '[']) && !is_xml_call(start) {
            content.extend([before, "<tool_call>"]);
            rest = after;
            continue;
        }
        // A server that stops at the closing tag leaves it out.
        let closed = after.split_once("</tool_call>");
        let call = read_call_text(out, closed.map_or(after, |(block, _)| block));
        let cut = |_| Rejection::cut_off("it ends inside a tool call");
        calls.push(if closed.is_some() { call? } else { call.map_err(cut)? });
        rest = closed.map_or("", |(_, rest)| rest);
        content += before.trim_end_matches('\n');
        out.saw(Format::Hermes);
    }
    if calls.is_empty() || !rest.trim().is_empty() {
        content += rest;
    }
    Ok((content, calls))
}

/// OpenHands has models without native calls write `<function=NAME>` with no `<tool_call>` around it.
pub(super) fn with_bare_calls_tagged<'a>(text: &'a str, tools: &[Value]) -> Cow<'a, str> {
    let names = tools.iter().filter_map(|tool| tool["function"]["name"].as_str());
    let openings = names.map(|name| format!("<function={name}>"));
    let used: Vec<String> =
        openings.filter(|tag| text.lines().any(|line| line.starts_with(tag))).collect();
    if used.is_empty() || text.contains("<tool_call>") {
        return Cow::Borrowed(text);
    }
    let closed = text.replace("</function>", "</function></tool_call>");
    Cow::Owned(
        used.iter().fold(closed, |text, tag| text.replace(tag, &format!("<tool_call>{tag}"))),
    )
}

/// The tool's name and its result, which OpenHands gives such a model as a user's message.
pub(super) fn split_execution_result(text: &str) -> Option<(&str, &str)> {
    text.strip_prefix("EXECUTION RESULT of [")?.split_once("]:\n")
}

/// The results in a text that consists of `<tool_response>` blocks and nothing else.
pub(super) fn split_results(text: &str) -> Option<Vec<&str>> {
    let inner = text.trim().strip_prefix("<tool_response>")?.strip_suffix("</tool_response>")?;
    let mut blocks = inner.split("</tool_response>");
    let first = blocks.next();
    let later = blocks.map(|block| block.trim_start().strip_prefix("<tool_response>"));
    [first].into_iter().chain(later).map(|block| Some(block?.trim_matches('\n'))).collect()
}
