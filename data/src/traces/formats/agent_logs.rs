//! What agents and evaluation harnesses wrap around their messages: the session logs of Claude
//! Code, Codex and Cursor, ATIF's steps, and Inspect's samples.

use serde_json::{Value, json};

use super::fields::{field, text_field};
use crate::traces::trace::Rejection;

/// Of Codex's lines that are no part of what the model saw or wrote.
const CODEX_EVENTS: [&str; 3] = ["session_meta", "event_msg", "turn_context"];

/// A line of a file that may be one session.
pub(crate) enum LogLine {
    Message(Value),
    /// The log's own bookkeeping, or a subagent's line.
    Skipped,
    /// The lines of the file are not one conversation from here on.
    Broken(Rejection),
    /// It is no line of a session log.
    Other(Value),
}

/// Follows the lines of one file.
#[derive(Default)]
pub(crate) struct Session {
    /// The id of Claude Code's last line.
    last: Option<Value>,
}

impl Session {
    pub(crate) fn read(&mut self, mut line: Value) -> LogLine {
        let kind = text_field(&line, &["type"]).unwrap_or_default().to_owned();
        let compacted = || Rejection::unsupported("its history was replaced by a summary");
        if line["payload"].is_object() {
            return match &kind[..] {
                "response_item" => LogLine::Message(line["payload"].take()),
                "compacted" => LogLine::Broken(compacted()),
                _ if CODEX_EVENTS.contains(&&kind[..]) => LogLine::Skipped,
                _ => LogLine::Other(line),
            };
        }
        let has_lists = ["messages", "conversations"].iter().any(|key| line.get(key).is_some());
        let is_claude =
            ["sessionId", "leafUuid", "snapshot"].iter().any(|key| line.get(key).is_some());
        if is_claude && !kind.is_empty() && !has_lists {
            return self
                .read_claude_code(&kind, line)
                .unwrap_or_else(|| LogLine::Broken(compacted()));
        }
        // Cursor has the role beside the message.
        if line["role"].is_string() && line.get("content").is_none() && line["message"].is_object()
        {
            let mut message = line["message"].take();
            message["role"] = line["role"].take();
            return LogLine::Message(message);
        }
        LogLine::Other(line)
    }

    /// `None` for a summary that takes the place of the history.
    fn read_claude_code(&mut self, kind: &str, mut line: Value) -> Option<LogLine> {
        if line["isSidechain"] == true || line.get("uuid").is_none() {
            return Some(LogLine::Skipped);
        }
        let previous = self.last.replace(line["uuid"].clone());
        if line["isCompactSummary"] == true {
            return None;
        }
        if !matches!(kind, "user" | "assistant") || !line["message"].is_object() {
            return Some(LogLine::Skipped);
        }
        // The results of parallel calls each name their own call as their parent.
        let is_request = kind == "user" && line["message"]["content"][0]["type"] != "tool_result";
        if is_request && previous.is_some_and(|previous| previous != line["parentUuid"]) {
            let rewound = Rejection::unsupported("the session goes back to an earlier message");
            return Some(LogLine::Broken(rewound));
        }
        Some(LogLine::Message(line["message"].take()))
    }
}

/// The samples of one of Inspect's logs, each of which is a record.
pub(crate) fn samples_of(record: &mut Value) -> Option<Value> {
    let is_log = record["eval"].is_object() && record["samples"][0].is_object();
    is_log.then(|| record["samples"].take())
}

/// A trajectory in the Agent Trajectory Interchange Format, as a record with messages.
pub(super) fn from_atif(record: &Value) -> Option<Result<Value, Rejection>> {
    text_field(record, &["schema_version"]).filter(|version| version.starts_with("ATIF"))?;
    let mut messages = Vec::new();
    for step in record["steps"].as_array()? {
        if step["source"] != "agent" {
            messages.push(json!({"role": step["source"], "content": step["message"]}));
            continue;
        }
        if step["is_copied_context"] == true {
            return Some(Err(Rejection::unsupported(
                "a step is copied from an earlier trajectory",
            )));
        }
        let call = |call: &Value| json!({"id": call["tool_call_id"], "name": call["function_name"], "arguments": call["arguments"]});
        let calls: Vec<Value> =
            step["tool_calls"].as_array().into_iter().flatten().map(call).collect();
        let role = if calls.is_empty() { "user" } else { "tool" };
        messages.push(json!({
            "role": "assistant",
            "content": step["message"],
            "reasoning": step["reasoning_content"],
            "tool_calls": calls,
        }));
        let result = |result: &Value| json!({"role": role, "tool_call_id": result["source_call_id"], "content": result["content"]});
        messages
            .extend(step["observation"]["results"].as_array().into_iter().flatten().map(result));
    }
    let agent = &record["agent"];
    let model = field(agent, &["model_name"]);
    Some(Ok(json!({"messages": messages, "tools": agent["tool_definitions"], "teacher": model})))
}
