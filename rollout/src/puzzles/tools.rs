//! The tools: Python, and those that the harness adds.

use anyhow::Result;
use arc_puzzles::{Grid, Puzzle};
use arc_sandbox::{Outcome, Sandbox, Session, Start, excerpt};
use arc_traces::{Conversation, ToolCall, ToolResult};
use serde_json::{Value, json};

use super::harness::{Answer, Harness, PythonTool};

const SUBMIT: &str = "submit_grid";

pub(crate) struct Tools<'a> {
    harness: Harness,
    sandbox: &'a Sandbox,
    start: Start,
    session: Session<'a>,
    /// A place for each test input's grid.
    grids: Vec<Option<Grid>>,
}

impl<'a> Tools<'a> {
    pub(crate) fn new(harness: Harness, sandbox: &'a Sandbox, start: Start, tests: usize) -> Self {
        let session = sandbox.session(start.clone());
        Self { harness, sandbox, session, start, grids: vec![None; tests] }
    }

    pub(crate) fn is_submission(&self, call: &ToolCall) -> bool {
        self.harness.answer == Answer::Grid && call.name == SUBMIT
    }

    pub(crate) fn has_every_grid(&self) -> bool {
        self.harness.answer == Answer::Grid && !self.grids.contains(&None)
    }

    pub(crate) fn call(&mut self, call: &ToolCall) -> Result<ToolResult> {
        let text = |name: &str| call.arguments.get(name).and_then(Value::as_str);
        let said = |content: String| ToolResult { content, is_error: false };
        Ok(match (&call.name[..], self.harness.python, text("code")) {
            ("python", PythonTool::Stateful, Some(code)) => describe(self.session.run(code)?),
            ("python", PythonTool::Stateless, Some(code)) => describe(Outcome {
                variables_lost: false,
                ..self.sandbox.session(self.start.clone()).run(code)?
            }),
            ("python", PythonTool::Stateful | PythonTool::Stateless, None) => {
                ToolResult::error("`python` needs the argument `code`, a string")
            }
            ("lookup_util", ..) if self.harness.utils => {
                let variables = [("query".to_owned(), json!(text("query").unwrap_or_default()))];
                let start =
                    Start { variables: variables.into_iter().collect(), ..Start::default() };
                let code = "import arc_utils; print(arc_utils.lookup_util(query))";
                describe(self.sandbox.session(start).run(code)?)
            }
            ("think", ..) if self.harness.think => said("Noted.".to_owned()),
            _ if self.is_submission(call) => match submit(call, &mut self.grids) {
                Ok(test) => said(format!("The output for test{test}_inp is submitted.")),
                Err(cause) => ToolResult::error(&cause),
            },
            (name, ..) => {
                let tools = self.harness.tools();
                let names = tools.iter().filter_map(|tool| tool["function"]["name"].as_str());
                let others = match names.map(|name| format!("`{name}`")).collect::<Vec<_>>() {
                    names if names.is_empty() => "nor any other".to_owned(),
                    names => format!("only {}", names.join(" and ")),
                };
                ToolResult::error(&format!("there is no tool `{}`, {others}", excerpt(name, 80)))
            }
        })
    }
}

/// The grid that a conversation's calls of `submit_grid` leave for each test input.
pub fn submitted(conversation: &Conversation, puzzle: &Puzzle) -> Vec<Option<Grid>> {
    let mut grids = vec![None; puzzle.test_inputs.len()];
    for call in conversation.turns().flat_map(|turn| &turn.calls).filter(|call| call.name == SUBMIT)
    {
        let _ = submit(call, &mut grids);
    }
    grids
}

fn submit(call: &ToolCall, grids: &mut [Option<Grid>]) -> Result<usize, String> {
    let test = match call.arguments.get("test").filter(|test| !test.is_null()) {
        Some(test) => test.as_u64().map(|test| test as usize).filter(|test| *test < grids.len()),
        None => grids.iter().position(Option::is_none),
    };
    let test = test.ok_or(format!("`test` must be a number below {}", grids.len()))?;
    grids[test] = Some(Grid::from_json(call.arguments.get("grid").unwrap_or(&Value::Null))?);
    Ok(test)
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
