//! The tools: Python, and those that the harness adds.

use anyhow::Result;
use arc_data::puzzles::{Grid, Puzzle};
use arc_data::traces::{Conversation, ToolCall, ToolResult};
use arc_rollout::{PythonSession, cell_result, unknown_tool};
use arc_sandbox::{Sandbox, Start};
use serde_json::{Value, json};

use crate::harness::{Answer, Harness, PythonTool};

const SUBMIT: &str = "submit_grid";

pub(crate) struct Tools<'a> {
    harness: &'a Harness,
    sandbox: &'a Sandbox,
    python: PythonSession<'a>,
    /// A place for each test input's grid.
    grids: Vec<Option<Grid>>,
}

impl<'a> Tools<'a> {
    pub(crate) fn new(
        harness: &'a Harness,
        sandbox: &'a Sandbox,
        start: Start,
        tests: usize,
    ) -> Self {
        let python = PythonSession::new(sandbox, start, harness.python == PythonTool::Stateful);
        Self { harness, sandbox, python, grids: vec![None; tests] }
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
        Ok(match &call.name[..] {
            "python" if self.harness.python != PythonTool::None => self.python.call(call)?,
            "lookup_util" if self.harness.utils => {
                let variables = [("query".to_owned(), json!(text("query").unwrap_or_default()))];
                let start =
                    Start { variables: variables.into_iter().collect(), ..Start::default() };
                let code = "import arc_utils; print(arc_utils.lookup_util(query))";
                cell_result(self.sandbox.session(start).run(code)?, None)
            }
            "think" if self.harness.think => said("Noted.".to_owned()),
            _ if self.is_submission(call) => match submit(call, &mut self.grids) {
                Ok(test) => said(format!("The output for test{test}_inp is submitted.")),
                Err(cause) => ToolResult::error(&cause),
            },
            name => unknown_tool(name, &self.harness.built_in_tools()),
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
