//! The `python` tool: what the model is told about each call that it attempts.

use anyhow::Result;
use arc_sandbox::{Outcome, Session, excerpt};
use arc_traces::{ToolCall, ToolResult};
use serde_json::Value;

pub(crate) fn answer_call(
    session: &mut Session,
    attempt: &Result<ToolCall, String>,
) -> Result<ToolResult> {
    let refuse = |cause: String| Ok(refusal(&cause));
    let call = match attempt {
        Ok(call) => call,
        Err(cause) => return refuse(format!("the call cannot be read: {cause}")),
    };
    match call.arguments.get("code").and_then(Value::as_str) {
        _ if call.name != "python" => {
            refuse(format!("there is no tool `{}`, only `python`", excerpt(&call.name, 80)))
        }
        None => refuse("`python` needs the argument `code`, a string".to_owned()),
        Some(code) => Ok(describe(session.run(code)?)),
    }
}

pub(crate) fn refusal(cause: &str) -> ToolResult {
    ToolResult { content: format!("Error: {cause}"), is_error: true }
}

/// `<map object at 0x7f3a…>` becomes `<map object>`. Addresses differ from run to run.
fn without_addresses(mut text: &str) -> String {
    let mut kept = String::new();
    while let Some((before, after)) = text.split_once(" at 0x") {
        let rest = after.trim_start_matches(|c: char| c.is_ascii_hexdigit());
        let is_address = after.len() - rest.len() >= 8;
        kept.extend([before, if is_address { "" } else { " at 0x" }]);
        text = if is_address { rest } else { after };
    }
    kept + text
}

fn describe(outcome: Outcome) -> ToolResult {
    let lost = "Your variables were lost. Those of the puzzle are there again.";
    let parts = [
        Some(outcome.printed.trim_end()).filter(|printed| !printed.is_empty()),
        outcome.result.as_ref().err().map(String::as_str),
        outcome.variables_lost.then_some(lost),
    ];
    let content = parts.into_iter().flatten().collect::<Vec<_>>().join("\n");
    let content =
        if content.is_empty() { "(no output)".to_owned() } else { without_addresses(&content) };
    ToolResult { content, is_error: outcome.result.is_err() }
}
