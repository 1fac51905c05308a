//! Raw Harmony text, as GPT-OSS reads and writes it:
//! `<|start|>HEADER<|message|>BODY<|end|>`, where a call ends in `<|call|>` instead.

use super::assembler::{Address, Assembler};
use super::calls::with_arguments;
use super::harmony_tools::{read_tools_section, tool_name};
use crate::traces::conversation::{Message, ToolResult};
use crate::traces::trace::{Format, Note, Rejection};

const START: &str = "<|start|>";
const CHANNEL: &str = "<|channel|>";
const MESSAGE: &str = "<|message|>";
const ENDS: [&str; 3] = ["<|end|>", "<|call|>", "<|return|>"];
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

pub(crate) fn is_harmony(text: &str) -> bool {
    [START, CHANNEL].iter().any(|start| text.trim_start().starts_with(start))
}

/// A stored conversation.
pub(super) fn read_harmony(out: &mut Assembler, text: &str) -> Result<(), Rejection> {
    out.saw(Format::Harmony);
    for message in split_messages(text.trim_start()) {
        let Some((header, body)) = message.split_once(MESSAGE) else {
            // A prompt ends with the header of the reply that it asks for.
            if matches!(message.trim(), "" | "assistant") {
                continue;
            }
            return Err(Rejection::broken(format!("a Harmony message has no body: {message}")));
        };
        let body = ENDS.iter().find_map(|end| body.trim_end().strip_suffix(end)).unwrap_or(body);
        // A completion starts inside the assistant's header.
        match header.split([' ', '<']).next().unwrap_or_default() {
            "system" | "developer" => read_instructions(out, body)?,
            "user" => out.push(Message::User(body.to_owned()))?,
            author if author.is_empty() || author.starts_with("assistant") => {
                let awaits_result = out.open_turn().is_some_and(|turn| !turn.calls.is_empty());
                if awaits_result && channel_of(header) == Some("final") {
                    return Err(Rejection::broken("it answers after a call that has no result"));
                }
                read_assistant(out, header, body)?;
            }
            tool => {
                let result = ToolResult { content: body.to_owned(), is_error: false };
                out.result(Address { id: None, name: Some(tool_name(tool)) }, result);
            }
        }
    }
    Ok(())
}

/// What a model wrote for one turn, which ends with its first call or its answer. A server that
/// misses the stop token lets it go on and play the tool.
pub(super) fn read_completion(out: &mut Assembler, text: &str) -> Result<(), Rejection> {
    out.saw(Format::Harmony);
    let mut rest = text.split("<|call|>").next().unwrap_or(text);
    if !rest.contains(MESSAGE) {
        return Err(Rejection::broken("it has no Harmony header"));
    }
    while let Some((header, after)) = rest.split_once(MESSAGE) {
        // The body ends at any marker, as the model may have left out those that come first.
        let is_marker = |at: &usize| {
            ENDS.iter().chain(&[START, CHANNEL]).any(|marker| after[*at..].starts_with(marker))
        };
        let end = after.match_indices("<|").map(|(at, _)| at).find(is_marker);
        let (body, later) = after.split_at(end.unwrap_or(after.len()));
        let (author, channel) =
            (header.split(CHANNEL).next().unwrap_or_default(), channel_of(header));
        if body.contains(MESSAGE) || author.starts_with("user") || author.contains("to=assistant") {
            return Err(Rejection::broken("it writes a message that is not the assistant's"));
        }
        if channel.is_none() && recipient_of(header).is_none() {
            return Err(Rejection::broken(format!(
                "a Harmony header has no known channel: {header}"
            )));
        }
        let ended = ENDS.iter().find_map(|end| later.strip_prefix(end));
        let started = ended.and_then(|next| next.trim_start().strip_prefix(START));
        let has_junk =
            author.split_whitespace().any(|word| word != "assistant" && !word.starts_with("to="));
        if has_junk || (started.is_none() && later.contains(MESSAGE)) {
            out.note(Note::MendedCall);
        }
        read_assistant(out, header, body)?;
        if channel == Some("final") || recipient_of(header).is_some() {
            break;
        }
        rest = started.or(ended).unwrap_or(later).trim_start_matches(START);
    }
    Ok(())
}

/// A marker inside a body is text, unless it stands where one message ends and the next starts.
/// Models sometimes leave out the start.
fn split_messages(text: &str) -> Vec<&str> {
    let text = text.strip_prefix(START).unwrap_or(text);
    let (mut messages, mut start) = (Vec::new(), 0);
    for (at, _) in text.match_indices("<|") {
        let Some(after) = ENDS.iter().find_map(|end| text[at..].strip_prefix(end)) else {
            continue;
        };
        let next = after.trim_start();
        let header = next.strip_prefix("assistant").unwrap_or(next);
        let bare = (header.starts_with(CHANNEL) || header.starts_with(" to=")).then_some(next);
        if let Some(next) = next.strip_prefix(START).or(bare) {
            messages.push(&text[start..text.len() - after.len()]);
            start = text.len() - next.len();
        }
    }
    messages.push(&text[start..]);
    messages
}

fn read_instructions(out: &mut Assembler, body: &str) -> Result<(), Rejection> {
    let is_own = |line: &&str| !BOILERPLATE.iter().any(|start| line.starts_with(start));
    let body = match body.strip_prefix("# Instructions\n") {
        Some(instructions) => format!("\n{instructions}"),
        None => body.lines().filter(is_own).flat_map(|line| ["\n", line]).collect(),
    };
    let section =
        body.rsplit_once("\n# Tools\n").map(|(own, tools)| (own, read_tools_section(tools)));
    let (own, tools) =
        section.filter(|(_, tools)| !tools.is_empty()).unwrap_or((&body, Vec::new()));
    out.tools.extend(tools);
    if own.trim().is_empty() { Ok(()) } else { out.push(Message::System(own.trim().to_owned())) }
}

fn read_assistant(out: &mut Assembler, header: &str, body: &str) -> Result<(), Rejection> {
    if let Some(tool) = recipient_of(header) {
        if !header.contains(&format!("to={tool}")) || header.matches(CHANNEL).count() > 1 {
            out.note(Note::MendedCall);
        }
        let call = match tool {
            "python" => with_arguments(out, tool, &serde_json::json!({"code": body}))?,
            _ => with_arguments(out, tool_name(tool), &body.into())?,
        };
        return out.call(None, call);
    }
    if channel_of(header) == Some("analysis") { out.reasoning(body) } else { out.content(body) }
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && !matches!(c, '_' | '-' | '.' | '='))
}

/// What stands before the first channel marker may be junk, and names no channel.
fn after_author(header: &str) -> &str {
    header.split_once(CHANNEL).map_or(header, |(_, rest)| rest)
}

fn channel_of(header: &str) -> Option<&'static str> {
    words(after_author(header))
        .find_map(|word| CHANNELS.into_iter().find(|name| word.starts_with(name)))
}

fn recipient_of(header: &str) -> Option<&str> {
    let mut addressed = words(header).filter_map(|word| word.strip_prefix("to="));
    // In a broken header the model writes the tool's name where the channel belongs.
    let is_tool = |word: &&str| word.trim_matches('.').contains('.') || *word == "python";
    let misplaced = || words(after_author(header)).find(is_tool);
    addressed.find(|name| !matches!(*name, "assistant" | "all" | "")).or_else(misplaced)
}
