//! Raw Harmony text, as GPT-OSS reads and writes it:
//! `<|start|>HEADER<|message|>BODY<|end|>`, where a call ends in `<|call|>` instead.

use super::assembler::{Address, Assembler};
use super::calls::with_arguments;
use super::harmony_tools::{read_tools_section, tool_name};
use crate::conversation::{Message, ToolResult};
use crate::trace::{Format, Note, Rejection};

const START: &str = "<|start|>";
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
    [START, "<|channel|>"].iter().any(|start| text.trim_start().starts_with(start))
}

pub(super) fn read_harmony(out: &mut Assembler, text: &str) -> Result<(), Rejection> {
    out.saw(Format::Harmony);
    for message in split_messages(text.trim_start()) {
        let Some((header, body)) = message.split_once("<|message|>") else {
            // A prompt ends with the header of the reply that it asks for.
            if matches!(message.trim(), "" | "assistant") {
                continue;
            }
            return Err(Rejection::broken(format!("a Harmony message has no body: {message}")));
        };
        let body = ENDS.iter().find_map(|end| body.trim_end().strip_suffix(end)).unwrap_or(body);
        // A completion starts inside the assistant's header.
        let author = header.split([' ', '<']).next().filter(|author| !author.is_empty());
        match author.unwrap_or("assistant") {
            "system" | "developer" => read_instructions(out, body)?,
            "user" => out.push(Message::User(body.to_owned()))?,
            "assistant" => read_assistant(out, header, body)?,
            tool => {
                let result = ToolResult { content: body.to_owned(), is_error: false };
                out.result(Address { id: None, name: Some(tool_name(tool)) }, result);
            }
        }
    }
    Ok(())
}

/// A marker inside a body is text, unless it stands where one message ends and the next starts.
fn split_messages(text: &str) -> Vec<&str> {
    let text = text.strip_prefix(START).unwrap_or(text);
    let (mut messages, mut start) = (Vec::new(), 0);
    for (at, _) in text.match_indices(START) {
        if ENDS.iter().any(|end| text[start..at].trim_end().ends_with(end)) {
            messages.push(&text[start..at]);
            start = at + START.len();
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
    let words: Vec<&str> = header.split([' ', '<', '|', '>']).collect();
    let addressed = words.iter().filter_map(|word| word.strip_prefix("to="));
    let recipient = addressed.into_iter().find(|name| !matches!(*name, "assistant" | "all"));
    // In a broken header the model writes the tool's name where the channel belongs.
    let misplaced = || words.iter().copied().find(|word| word.contains('.') || *word == "python");
    if let Some(tool) = recipient.or_else(misplaced) {
        if recipient.is_none() || header.matches("<|channel|>").count() > 1 {
            out.note(Note::MendedCall);
        }
        let call = match tool {
            "python" => with_arguments(out, tool, &serde_json::json!({"code": body}))?,
            _ => with_arguments(out, tool_name(tool), &body.into())?,
        };
        return out.call(None, call);
    }
    match words.iter().find(|word| CHANNELS.contains(word)) {
        Some(&"analysis") => out.reasoning(body),
        _ => out.content(body),
    }
}
