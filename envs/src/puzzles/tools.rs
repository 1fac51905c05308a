//! Runs the built-in tools of a puzzle: `python`, and the tools that the harness's options add.

use anyhow::Result;
use arc_data::puzzles::{Grid, Puzzle};
use arc_data::traces::{Conversation, ToolCall, ToolResult};
use arc_rollout::{PythonSession, cell_result, unknown_tool};
use arc_sandbox::{Sandbox, Start};
use serde_json::{Value, json};

use crate::harness::{Answer, Harness, PythonTool};

const SUBMIT_TOOL: &str = "submit_grid";

/// The tools of one episode.
pub(crate) struct Tools<'a> {
    harness: &'a Harness,
    sandbox: &'a Sandbox,
    python: PythonSession<'a>,
    /// For each test input, the grid that has been submitted as its output.
    submitted_grids: Vec<Option<Grid>>,
}

impl<'a> Tools<'a> {
    pub(crate) fn new(
        harness: &'a Harness,
        sandbox: &'a Sandbox,
        start: Start,
        test_count: usize,
    ) -> Self {
        let python = PythonSession::new(sandbox, start, harness.python == PythonTool::Stateful);
        Self { harness, sandbox, python, submitted_grids: vec![None; test_count] }
    }

    pub(crate) fn is_submission(&self, call: &ToolCall) -> bool {
        self.harness.answer == Answer::Grid && call.name == SUBMIT_TOOL
    }

    /// Whether the answer is given as grids, and a grid has been submitted for every test input.
    pub(crate) fn has_every_grid(&self) -> bool {
        self.harness.answer == Answer::Grid && !self.submitted_grids.contains(&None)
    }

    /// Runs a call. A tool that the harness has switched off is treated as unknown.
    pub(crate) fn call(&mut self, call: &ToolCall) -> Result<ToolResult> {
        match call.name.as_str() {
            "python" if self.harness.python != PythonTool::None => self.python.call(call),
            "lookup_util" if self.harness.utils => self.lookup_util(call),
            "think" if self.harness.think => Ok(success("Noted.".to_owned())),
            _ if self.is_submission(call) => Ok(self.submit_grid(call)),
            name => Ok(unknown_tool(name, &self.harness.built_in_tools())),
        }
    }

    /// Searches `arc_utils` in a fresh interpreter, which leaves the model's own variables alone.
    fn lookup_util(&self, call: &ToolCall) -> Result<ToolResult> {
        let query = call.arguments.get("query").and_then(Value::as_str).unwrap_or_default();
        let variables = [("query".to_owned(), json!(query))].into_iter().collect();
        let start = Start { variables, ..Start::default() };

        let code = "import arc_utils; print(arc_utils.lookup_util(query))";
        Ok(cell_result(self.sandbox.session(start).run(code)?, None))
    }

    fn submit_grid(&mut self, call: &ToolCall) -> ToolResult {
        match store_submission(call, &mut self.submitted_grids) {
            Ok(test) => success(format!("The output for test{test}_inp is submitted.")),
            Err(cause) => ToolResult::error(&cause),
        }
    }
}

/// For each test input, the last valid grid that the conversation submits with `submit_grid`.
pub fn submitted(conversation: &Conversation, puzzle: &Puzzle) -> Vec<Option<Grid>> {
    let mut grids = vec![None; puzzle.test_inputs.len()];
    for call in conversation.turns().flat_map(|turn| &turn.calls) {
        if call.name == SUBMIT_TOOL {
            // An invalid call submits nothing.
            let _ = store_submission(call, &mut grids);
        }
    }
    grids
}

/// Stores the grid of a call of `submit_grid`, and returns the index of its test input. A call without
/// the argument `test` is for the first test input that has no grid yet.
fn store_submission(call: &ToolCall, grids: &mut [Option<Grid>]) -> Result<usize, String> {
    let argument = |name: &str| call.arguments.get(name).unwrap_or(&Value::Null);

    let test = match argument("test") {
        Value::Null => grids.iter().position(Option::is_none),
        given => given.as_u64().map(|test| test as usize).filter(|test| *test < grids.len()),
    };
    let test = test.ok_or_else(|| format!("`test` must be a number below {}", grids.len()))?;

    grids[test] = Some(Grid::from_json(argument("grid"))?);
    Ok(test)
}

fn success(content: String) -> ToolResult {
    ToolResult { content, is_error: false }
}
