//! Reads raw Harmony text, the format that GPT-OSS reads and writes.
//!
//! A message is `<|start|>HEADER<|message|>BODY<|end|>`, and a tool call ends in `<|call|>`
//! instead. The header names the author, the channel and, for a call, the recipient:
//! `assistant<|channel|>commentary to=functions.search`. The `analysis` channel holds thinking, and
//! the `final` channel holds the answer.

use serde_json::json;

use super::assembler::{Assembler, CallReference};
use super::calls::build_call;
use super::harmony_tools::{read_tools_section, tool_name};
use crate::traces::conversation::{Message, ToolResult};
use crate::traces::trace::{Format, Note, Rejection};

const START: &str = "<|start|>";
const CHANNEL: &str = "<|channel|>";
const MESSAGE: &str = "<|message|>";
const END_MARKERS: [&str; 3] = ["<|end|>", "<|call|>", "<|return|>"];
const CHANNELS: [&str; 3] = ["analysis", "commentary", "final"];

/// Lines of the system message that configure GPT-OSS and would be false for any other model.
const BOILERPLATE: [&str; 6] = [
    "You are ChatGPT",
    "Knowledge cutoff:",
    "Current date:",
    "Reasoning:",
    "# Valid channels:",
    "Calls to these tools must go",
];

/// Whether `text` starts like a Harmony conversation or completion.
pub(crate) fn is_harmony(text: &str) -> bool {
    let text = text.trim_start();
    text.starts_with(START) || text.starts_with(CHANNEL)
}

/// Reads a whole stored conversation.
pub(super) fn read_harmony(assembler: &mut Assembler, text: &str) -> Result<(), Rejection> {
    assembler.saw_format(Format::Harmony);
    for message in split_messages(text.trim_start()) {
        let Some((header, body)) = message.split_once(MESSAGE) else {
            // A prompt ends with the header of the reply that it asks for.
            if matches!(message.trim(), "" | "assistant") {
                continue;
            }
            return Err(Rejection::broken(format!("a Harmony message has no body: {message}")));
        };
        let without_end =
            END_MARKERS.iter().find_map(|marker| body.trim_end().strip_suffix(marker));
        let body = without_end.unwrap_or(body);

        let author = header.split([' ', '<']).next().unwrap_or_default();
        match author {
            "system" | "developer" => read_instructions(assembler, body)?,
            "user" => assembler.add_message(Message::User(body.to_owned()))?,
            // A completion starts inside the assistant's header, so its author is empty.
            _ if author.is_empty() || author.starts_with("assistant") => {
                if assembler.awaits_result() && channel_of(header) == Some("final") {
                    let detail = "the assistant answers after a call that has no result";
                    return Err(Rejection::broken(detail));
                }
                read_assistant_message(assembler, header, body)?;
            }
            tool => {
                let reference = CallReference { id: None, name: Some(tool_name(tool)) };
                let result = ToolResult { content: body.to_owned(), is_error: false };
                assembler.add_result(reference, result);
            }
        }
    }
    Ok(())
}

/// Reads what a model wrote for one turn. The turn ends with its first call or its answer, and any
/// further text is ignored: a server that misses the stop token lets the model invent tool results.
pub(super) fn read_completion(assembler: &mut Assembler, text: &str) -> Result<(), Rejection> {
    assembler.saw_format(Format::Harmony);
    let mut remaining = text.split("<|call|>").next().unwrap_or(text);
    if !remaining.contains(MESSAGE) {
        return Err(Rejection::broken("the reply has no Harmony header"));
    }

    while let Some((header, after_header)) = remaining.split_once(MESSAGE) {
        let (body, after_body) = after_header.split_at(end_of_body(after_header));
        let author = header.split(CHANNEL).next().unwrap_or_default();
        let channel = channel_of(header);
        let is_call = recipient_of(header).is_some();
        if body.contains(MESSAGE) || author.starts_with("user") || author.contains("to=assistant") {
            return Err(Rejection::broken("the reply has a message that is not the assistant's"));
        }
        if channel.is_none() && !is_call {
            let detail = format!("a Harmony header has no known channel: {header}");
            return Err(Rejection::broken(detail));
        }

        // A well-formed message is followed by an end marker, and the next message by a start
        // marker.
        let after_end = strip_end_marker(after_body);
        let after_start = after_end.and_then(|next| next.trim_start().strip_prefix(START));
        let lacks_marker = after_start.is_none() && after_body.contains(MESSAGE);
        let has_junk_in_author =
            author.split_whitespace().any(|word| word != "assistant" && !word.starts_with("to="));
        if has_junk_in_author || lacks_marker {
            assembler.note(Note::MendedCall);
        }

        read_assistant_message(assembler, header, body)?;
        if channel == Some("final") || is_call {
            break;
        }
        remaining = after_start.or(after_end).unwrap_or(after_body).trim_start_matches(START);
    }
    Ok(())
}

/// The offset at which a sampled message's body ends. A start or channel marker ends the body too,
/// because the model may have left out the end marker.
fn end_of_body(text: &str) -> usize {
    for (offset, _) in text.match_indices("<|") {
        let mut markers = END_MARKERS.iter().chain(&[START, CHANNEL]);
        if markers.any(|marker| text[offset..].starts_with(marker)) {
            return offset;
        }
    }
    text.len()
}

fn strip_end_marker(text: &str) -> Option<&str> {
    END_MARKERS.iter().find_map(|marker| text.strip_prefix(marker))
}

/// Splits a conversation into messages, each without its start marker and with its end marker. An
/// end marker that is not followed by another message is ordinary text of the body.
fn split_messages(text: &str) -> Vec<&str> {
    let text = text.strip_prefix(START).unwrap_or(text);
    let mut messages = Vec::new();
    let mut message_start = 0;
    for (offset, _) in text.match_indices("<|") {
        if let Some(after_end) = strip_end_marker(&text[offset..])
            && let Some(next_message) = start_of_message(after_end)
        {
            messages.push(&text[message_start..text.len() - after_end.len()]);
            message_start = text.len() - next_message.len();
        }
    }
    messages.push(&text[message_start..]);
    messages
}

/// If `text` opens a message, returns the text from that message's header on. Models sometimes
/// leave out the start marker, so a bare assistant header counts too.
fn start_of_message(text: &str) -> Option<&str> {
    let text = text.trim_start();
    let after_author = text.strip_prefix("assistant").unwrap_or(text);
    let is_bare_header = after_author.starts_with(CHANNEL) || after_author.starts_with(" to=");
    if is_bare_header { Some(text) } else { text.strip_prefix(START) }
}

/// Reads a system or developer message, which holds instructions, tool declarations or both.
fn read_instructions(assembler: &mut Assembler, body: &str) -> Result<(), Rejection> {
    // Each line gets a newline before it, so that the heading of the tools is found on any line.
    let body: String = match body.strip_prefix("# Instructions\n") {
        Some(instructions) => format!("\n{instructions}"),
        None => body
            .lines()
            .filter(|line| !BOILERPLATE.iter().any(|prefix| line.starts_with(prefix)))
            .flat_map(|line| ["\n", line])
            .collect(),
    };

    let mut instructions = body.trim();
    if let Some((before_tools, section)) = body.rsplit_once("\n# Tools\n") {
        let tools = read_tools_section(section);
        if !tools.is_empty() {
            instructions = before_tools.trim();
            assembler.tools.extend(tools);
        }
    }

    if instructions.is_empty() {
        return Ok(());
    }
    assembler.add_message(Message::System(instructions.to_owned()))
}

/// Adds one of the assistant's messages to the open turn, as a call, as thinking or as content.
fn read_assistant_message(
    assembler: &mut Assembler,
    header: &str,
    body: &str,
) -> Result<(), Rejection> {
    if let Some(tool) = recipient_of(header) {
        let is_malformed =
            !header.contains(&format!("to={tool}")) || header.matches(CHANNEL).count() > 1;
        if is_malformed {
            assembler.note(Note::MendedCall);
        }
        // The body of a call to the built-in `python` tool is code, and not JSON.
        let arguments = if tool == "python" { json!({"code": body}) } else { body.into() };
        let call = build_call(assembler, tool_name(tool), &arguments)?;
        assembler.add_call(None, call)
    } else if channel_of(header) == Some("analysis") {
        assembler.add_reasoning(body)
    } else {
        assembler.add_content(body)
    }
}

/// The words of a header. `to=functions.search` is one word.
fn header_words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && !matches!(c, '_' | '-' | '.' | '='))
}

/// The header after its first channel marker. The text before that marker may be junk, and must not
/// be taken for a channel's name.
fn after_channel_marker(header: &str) -> &str {
    header.split_once(CHANNEL).map_or(header, |(_, rest)| rest)
}

fn channel_of(header: &str) -> Option<&'static str> {
    header_words(after_channel_marker(header))
        .find_map(|word| CHANNELS.into_iter().find(|channel| word.starts_with(channel)))
}

/// The tool that a message calls, with its namespace. `None` if the message is not a call.
fn recipient_of(header: &str) -> Option<&str> {
    let addressed = header_words(header)
        .filter_map(|word| word.strip_prefix("to="))
        .find(|name| !matches!(*name, "assistant" | "all" | ""));
    if addressed.is_some() {
        return addressed;
    }

    // In a broken header the model writes the tool's name where the channel belongs.
    header_words(after_channel_marker(header))
        .find(|word| word.trim_matches('.').contains('.') || *word == "python")
}
