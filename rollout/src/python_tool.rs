//! The `python` tool, which any environment may offer.

use anyhow::Result;
use arc_data::traces::{ToolCall, ToolResult};
use arc_sandbox::{Outcome, Sandbox, Session, Start, excerpt};
use serde_json::Value;

use crate::tool_errors::{NO_CODE, UNKNOWN_TOOL};

/// The result of a cell that printed nothing.
pub const NO_OUTPUT: &str = "(no output)";

pub struct PythonSession<'a> {
    sandbox: &'a Sandbox,
    start: Start,
    /// `None` if each call has a fresh interpreter.
    session: Option<Session<'a>>,
}

impl<'a> PythonSession<'a> {
    pub fn new(sandbox: &'a Sandbox, start: Start, is_stateful: bool) -> Self {
        Self { sandbox, session: is_stateful.then(|| sandbox.session(start.clone())), start }
    }

    pub fn call(&mut self, call: &ToolCall) -> Result<ToolResult> {
        let code = match code_of(call) {
            Ok(code) => code,
            Err(refusal) => return Ok(refusal),
        };
        let Some(session) = &mut self.session else {
            return Ok(cell_result(self.sandbox.session(self.start.clone()).run(code)?, None));
        };
        let lost = match self.start.variables.is_empty() {
            true => "Your variables were lost.",
            false => "Your variables were lost. Those of the puzzle are there again.",
        };
        Ok(cell_result(session.run(code)?, Some(lost)))
    }
}

/// The code of a call of `python`, or the result of a call that has none.
pub fn code_of(call: &ToolCall) -> Result<&str, ToolResult> {
    call.arguments.get("code").and_then(Value::as_str).ok_or_else(|| ToolResult::error(NO_CODE))
}

/// The result of calling a tool that is not among those of these schemas.
pub fn unknown_tool(name: &str, schemas: &[Value]) -> ToolResult {
    let others =
        match schemas.iter().map(|tool| format!("`{}`", tool_name(tool))).collect::<Vec<_>>() {
            names if names.is_empty() => "nor any other".to_owned(),
            names => format!("only {}", names.join(" and ")),
        };
    ToolResult::error(&format!("{UNKNOWN_TOOL} `{}`, {others}", excerpt(name, 80)))
}

pub fn tool_name(schema: &Value) -> &str {
    schema["function"]["name"].as_str().unwrap_or_default()
}

/// A cell's outcome as the tool's result. `lost` is what to say if the interpreter was lost.
pub fn cell_result(outcome: Outcome, lost: Option<&str>) -> ToolResult {
    let parts = [
        Some(outcome.printed.trim_end()).filter(|printed| !printed.is_empty()),
        outcome.result.as_ref().err().map(String::as_str),
        lost.filter(|_| outcome.variables_lost),
    ];
    let content = parts.into_iter().flatten().collect::<Vec<_>>().join("\n");
    let content =
        if content.is_empty() { NO_OUTPUT.to_owned() } else { without_addresses(&content) };
    ToolResult { content, is_error: outcome.result.is_err() }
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
