//! The `python` tool, which any environment may offer.

use anyhow::Result;
use arc_data::traces::{ToolCall, ToolResult};
use arc_sandbox::{CallOutcome, Sandbox, Session, Start, excerpt};
use serde_json::Value;

use crate::tool_errors::{NO_CODE, UNKNOWN_TOOL};

/// The result of a cell that printed nothing.
pub const NO_OUTPUT: &str = "(no output)";

/// How much of an unknown tool's name is quoted back to the model.
const MAX_QUOTED_NAME_BYTES: usize = 80;
/// A shorter hexadecimal number is not taken for a memory address.
const MIN_ADDRESS_DIGITS: usize = 8;

/// The `python` tool of one episode. Each call runs one cell of code in the sandbox.
pub struct PythonSession<'a> {
    sandbox: &'a Sandbox,
    /// The variables and the seed that an interpreter starts with.
    start: Start,
    /// The interpreter that lasts from call to call. `None` if each call has a fresh interpreter.
    session: Option<Session<'a>>,
}

impl<'a> PythonSession<'a> {
    pub fn new(sandbox: &'a Sandbox, start: Start, is_stateful: bool) -> Self {
        let session = is_stateful.then(|| sandbox.session(start.clone()));
        Self { sandbox, start, session }
    }

    /// Runs the call's code. An error in the code is a [`ToolResult`], and an `Err` is a failure of
    /// the sandbox.
    pub fn call(&mut self, call: &ToolCall) -> Result<ToolResult> {
        let code = match code_of(call) {
            Ok(code) => code,
            Err(refusal) => return Ok(refusal),
        };
        let Some(session) = &mut self.session else {
            let outcome = self.sandbox.session(self.start.clone()).run(code)?;
            return Ok(cell_result(outcome, None));
        };

        let loss_notice = if self.start.variables.is_empty() {
            "Your variables were lost."
        } else {
            "Your variables were lost. Those of the puzzle are there again."
        };
        Ok(cell_result(session.run(code)?, Some(loss_notice)))
    }
}

/// The `code` argument of a call of `python`. Without it, the error is the result to show the model.
pub fn code_of(call: &ToolCall) -> Result<&str, ToolResult> {
    call.arguments.get("code").and_then(Value::as_str).ok_or_else(|| ToolResult::error(NO_CODE))
}

/// The result of a call of a tool that is not in `schemas`. It lists the tools that exist.
pub fn unknown_tool(name: &str, schemas: &[Value]) -> ToolResult {
    let known: Vec<String> = schemas.iter().map(|tool| format!("`{}`", tool_name(tool))).collect();
    let alternatives = if known.is_empty() {
        "nor any other".to_owned()
    } else {
        format!("only {}", known.join(" and "))
    };

    let name = excerpt(name, MAX_QUOTED_NAME_BYTES);
    ToolResult::error(&format!("{UNKNOWN_TOOL} `{name}`, {alternatives}"))
}

/// The name in a tool's schema, which has OpenAI's format.
pub fn tool_name(schema: &Value) -> &str {
    schema["function"]["name"].as_str().unwrap_or_default()
}

/// What the model is shown of a cell: what it printed, its error, and `loss_notice` if the
/// interpreter had to be restarted.
pub fn cell_result(outcome: CallOutcome, loss_notice: Option<&str>) -> ToolResult {
    let mut parts = Vec::new();
    let printed = outcome.printed.trim_end();
    if !printed.is_empty() {
        parts.push(printed);
    }
    if let Err(error) = &outcome.result {
        parts.push(error);
    }
    if outcome.variables_lost {
        parts.extend(loss_notice);
    }

    let text = parts.join("\n");
    let content = if text.is_empty() { NO_OUTPUT.to_owned() } else { without_addresses(&text) };
    ToolResult { content, is_error: outcome.result.is_err() }
}

/// Turns `<map object at 0x7f3a…>` into `<map object>`, because addresses differ from run to run.
fn without_addresses(mut text: &str) -> String {
    const MARKER: &str = " at 0x";

    let mut kept = String::new();
    while let Some((before, after_marker)) = text.split_once(MARKER) {
        kept += before;
        let after_digits = after_marker.trim_start_matches(|c: char| c.is_ascii_hexdigit());
        let digit_count = after_marker.len() - after_digits.len();
        if digit_count >= MIN_ADDRESS_DIGITS {
            text = after_digits;
        } else {
            kept += MARKER;
            text = after_marker;
        }
    }
    kept + text
}
