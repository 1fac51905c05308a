//! Unwraps the messages in the logs of agents and evaluation harnesses: the session logs of Claude
//! Code, Codex and Cursor, and the evaluation logs of Inspect.

use serde_json::Value;

use super::fields::text_field;
use crate::traces::trace::Rejection;

/// The types of Codex's lines that hold nothing that the model saw or wrote.
const CODEX_EVENTS: [&str; 3] = ["session_meta", "event_msg", "turn_context"];

/// What one line of a file turns out to be.
pub(crate) enum LogLine {
    /// A message of the session, without the log's wrapping.
    Message(Value),
    /// The log's own bookkeeping, or a subagent's line.
    Skipped,
    /// From this line on, the file is not one continuous conversation.
    Broken(Rejection),
    /// A line that belongs to no session log. The value is unchanged.
    Other(Value),
}

/// Reads the lines of one file, in order.
#[derive(Default)]
pub(crate) struct SessionLog {
    /// The `uuid` of the previous line, in a log of Claude Code.
    previous_uuid: Option<Value>,
}

impl SessionLog {
    pub(crate) fn read(&mut self, mut line: Value) -> LogLine {
        let line_type = text_field(&line, &["type"]).unwrap_or_default().to_owned();
        if line["payload"].is_object() {
            return read_codex(&line_type, line);
        }

        let has_any = |keys: &[&str]| keys.iter().any(|key| line.get(key).is_some());
        let is_claude_code = has_any(&["sessionId", "leafUuid", "snapshot"])
            && !line_type.is_empty()
            && !has_any(&["messages", "conversations"]);
        if is_claude_code {
            return self.read_claude_code(&line_type, line);
        }

        // Cursor puts the role beside the message, and not inside it.
        let is_cursor = line["role"].is_string()
            && line.get("content").is_none()
            && line["message"].is_object();
        if is_cursor {
            let mut message = line["message"].take();
            message["role"] = line["role"].take();
            return LogLine::Message(message);
        }
        LogLine::Other(line)
    }

    fn read_claude_code(&mut self, line_type: &str, mut line: Value) -> LogLine {
        if line["isSidechain"] == true || line.get("uuid").is_none() {
            return LogLine::Skipped;
        }
        let previous_uuid = self.previous_uuid.replace(line["uuid"].clone());
        if line["isCompactSummary"] == true {
            return compacted();
        }
        if !matches!(line_type, "user" | "assistant") || !line["message"].is_object() {
            return LogLine::Skipped;
        }

        // A line whose parent is not the previous line shows that the user rewound the session.
        // Tool results are exempt, since the results of parallel calls each have their own call as
        // parent.
        let is_user_prompt =
            line_type == "user" && line["message"]["content"][0]["type"] != "tool_result";
        if is_user_prompt && previous_uuid.is_some_and(|uuid| uuid != line["parentUuid"]) {
            let rewound = Rejection::unsupported("the session goes back to an earlier message");
            return LogLine::Broken(rewound);
        }
        LogLine::Message(line["message"].take())
    }
}

fn read_codex(line_type: &str, mut line: Value) -> LogLine {
    match line_type {
        "response_item" => LogLine::Message(line["payload"].take()),
        "compacted" => compacted(),
        _ if CODEX_EVENTS.contains(&line_type) => LogLine::Skipped,
        _ => LogLine::Other(line),
    }
}

fn compacted() -> LogLine {
    LogLine::Broken(Rejection::unsupported("the session's history was replaced by a summary"))
}

/// If `record` is an evaluation log of Inspect, takes out its list of samples. Each sample is a
/// record.
pub(crate) fn take_inspect_samples(record: &mut Value) -> Option<Value> {
    let is_inspect_log = record["eval"].is_object() && record["samples"][0].is_object();
    is_inspect_log.then(|| record["samples"].take())
}
