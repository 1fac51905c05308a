//! Runs a model's program on a puzzle in the sandbox. The functions that run code take a
//! [`Puzzle`], which has no test outputs, so those cannot reach the sandbox.

use anyhow::Result;
use arc_data::puzzles::{Grid, Pair, Puzzle};
use arc_sandbox::{Sandbox, Session, Start};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::answer::{defined_function, extract_program};
use crate::score::task_score;

const NO_PROGRAM: &str = "no code block defines `transform`";

/// What one episode predicts for a puzzle's test inputs, before it is graded.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    /// Whether the program reproduces every training output.
    pub train_fit: bool,
    /// Why there is no grid for the first test input that lacks one.
    pub error: Option<String>,
    /// The predicted grid for each test input, if there is one.
    pub predictions: Vec<Option<Grid>>,
}

impl Attempt {
    /// Runs the program in the text of a model's final answer.
    pub fn of_answer(sandbox: &Sandbox, answer: &str, puzzle: &Puzzle) -> Result<Self> {
        match extract_program(answer) {
            Some(program) => Self::of_program(sandbox, &program, puzzle),
            None => Ok(Self::without_program(puzzle, NO_PROGRAM)),
        }
    }

    /// Runs a program in a fresh interpreter. An `Err` means that the sandbox failed. A failure of
    /// the program itself is reported in [`Self::error`].
    pub fn of_program(sandbox: &Sandbox, program: &str, puzzle: &Puzzle) -> Result<Self> {
        let mut runner = ProgramRunner::new(sandbox, program, puzzle);

        let mut predictions = Vec::new();
        let mut error = None;
        for input in &puzzle.test_inputs {
            match runner.apply(input)? {
                Ok(grid) => predictions.push(Some(grid)),
                Err(cause) => {
                    predictions.push(None);
                    error.get_or_insert(cause);
                }
            }
        }

        let train_fit = runner.fits_all(&puzzle.train)?;
        Ok(Self { train_fit, error, predictions })
    }

    /// The attempt of an episode that submitted grids directly, without a program.
    pub fn of_grids(predictions: Vec<Option<Grid>>) -> Self {
        let error = predictions.contains(&None).then(|| "no grid was submitted".to_owned());
        Self { train_fit: false, error, predictions }
    }

    /// The attempt of an episode that left no program to run.
    pub fn without_program(puzzle: &Puzzle, reason: &str) -> Self {
        let predictions = vec![None; puzzle.test_inputs.len()];
        Self { train_fit: false, error: Some(reason.to_owned()), predictions }
    }

    /// The share of the test outputs that are exactly right.
    pub fn reward(&self, answers: &[Grid]) -> f64 {
        task_score(answers, &[&self.predictions])
    }
}

/// Feedback for the model on the first training pair that the program in `answer` gets wrong.
/// `None` if the program fits every pair.
pub fn misfit(sandbox: &Sandbox, answer: &str, puzzle: &Puzzle) -> Result<Option<String>> {
    let Some(program) = extract_program(answer) else { return Ok(Some(NO_PROGRAM.to_owned())) };
    let mut runner = ProgramRunner::new(sandbox, &program, puzzle);

    let size = |grid: &Grid| format!("{}x{}", grid.height(), grid.width());
    for (index, Pair { input, output }) in puzzle.train.iter().enumerate() {
        let fault = match runner.apply(input)? {
            Ok(grid) if grid == *output => continue,
            Ok(grid) if size(&grid) == size(output) => {
                let cell_pairs = grid.cells().iter().zip(output.cells());
                let wrong = cell_pairs.filter(|(a, b)| a != b).count();
                format!("gets {wrong} of {} cells wrong", output.cells().len())
            }
            Ok(grid) => format!("gives {} cells in place of {}", size(&grid), size(output)),
            Err(error) => format!("fails:\n{error}"),
        };
        return Ok(Some(format!("on train{index}_inp it {fault}")));
    }
    Ok(None)
}

/// The global variables that the Python tool and a graded program both start with.
pub fn puzzle_variables(puzzle: &Puzzle) -> Map<String, Value> {
    let mut variables = Map::new();
    for (index, pair) in puzzle.train.iter().enumerate() {
        variables.insert(format!("train{index}_inp"), json!(pair.input));
        variables.insert(format!("train{index}_out"), json!(pair.output));
    }
    for (index, input) in puzzle.test_inputs.iter().enumerate() {
        variables.insert(format!("test{index}_inp"), json!(input));
    }

    let test: Vec<Value> = puzzle.test_inputs.iter().map(|input| json!({"input": input})).collect();
    variables.insert("puzzle".to_owned(), json!({"train": puzzle.train, "test": test}));
    variables
}

/// Calls a program's function on one grid after another, all in one sandbox session.
struct ProgramRunner<'a> {
    session: Session<'a>,
    program: &'a str,
    /// The result of running the program's top level. `None` until that has run, and again after a
    /// crash has lost the session's variables.
    top_level: Option<Result<(), String>>,
}

impl<'a> ProgramRunner<'a> {
    fn new(sandbox: &'a Sandbox, program: &'a str, puzzle: &Puzzle) -> Self {
        // The module is not `__main__`, so demo code under `if __name__ == "__main__"` does not
        // run.
        let start = Start { variables: puzzle_variables(puzzle), seed: 0, module_name: "answer" };
        Self { session: sandbox.session(start), program, top_level: None }
    }

    /// Whether the program reproduces every pair. Stops at the first that it gets wrong.
    fn fits_all(&mut self, pairs: &[Pair]) -> Result<bool> {
        for pair in pairs {
            if !self.apply(&pair.input)?.is_ok_and(|grid| grid == pair.output) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The program's output for `input`. The outer error is a failure of the sandbox, and the inner
    /// error is a failure of the program.
    fn apply(&mut self, input: &Grid) -> Result<Result<Grid, String>> {
        if self.top_level.is_none() {
            self.top_level = Some(self.session.run(self.program)?.result.map(drop));
        }
        if let Some(Err(error)) = &self.top_level {
            return Ok(Err(error.clone()));
        }

        let function = defined_function(self.program).unwrap_or("transform");
        let outcome = self.session.call(function, input)?;
        if outcome.variables_lost {
            self.top_level = None;
        }

        let to_grid =
            |value| Grid::from_json(&value).map_err(|cause| format!("invalid result: {cause}"));
        Ok(outcome.result.and_then(to_grid))
    }
}
