//! Runs a program on a puzzle. Nothing here is given the answers, so none can reach the sandbox.

use anyhow::Result;
use arc_data::puzzles::{Grid, Pair, Puzzle};
use arc_sandbox::{Sandbox, Session, Start};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::answer::{extract_program, function_of};
use crate::score::task_score;

const NO_PROGRAM: &str = "no code block defines `transform`";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    /// Whether it reproduces every training output.
    pub train_fit: bool,
    /// The first reason why a test input got no grid.
    pub error: Option<String>,
    pub predictions: Vec<Option<Grid>>,
}

impl Attempt {
    pub fn of_answer(sandbox: &Sandbox, answer: &str, puzzle: &Puzzle) -> Result<Self> {
        match extract_program(answer) {
            Some(program) => Self::of_program(sandbox, &program, puzzle),
            None => Ok(Self::without_program(puzzle, NO_PROGRAM)),
        }
    }

    /// Runs a program in a fresh interpreter. An `Err` is a failure of the sandbox, never its own.
    pub fn of_program(sandbox: &Sandbox, program: &str, puzzle: &Puzzle) -> Result<Self> {
        let mut runner = Runner::new(sandbox, program, puzzle);
        let results = puzzle.test_inputs.iter().map(|input| runner.apply(input));
        let results: Vec<Result<Grid, String>> = results.collect::<Result<_>>()?;
        let mut train_fit = true;
        for pair in &puzzle.train {
            train_fit =
                train_fit && runner.apply(&pair.input)?.is_ok_and(|grid| grid == pair.output);
        }
        let error = results.iter().find_map(|result| result.clone().err());
        Ok(Self { train_fit, error, predictions: results.into_iter().map(Result::ok).collect() })
    }

    /// Grids that were handed in without a program.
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

/// What the program in `answer` gets wrong first on the training pairs, if anything.
pub fn misfit(sandbox: &Sandbox, answer: &str, puzzle: &Puzzle) -> Result<Option<String>> {
    let Some(program) = extract_program(answer) else { return Ok(Some(NO_PROGRAM.to_owned())) };
    let mut runner = Runner::new(sandbox, &program, puzzle);
    let size = |grid: &Grid| format!("{}x{}", grid.height(), grid.width());
    for (i, Pair { input, output }) in puzzle.train.iter().enumerate() {
        let fault = match runner.apply(input)? {
            Ok(grid) if grid == *output => continue,
            Ok(grid) if size(&grid) == size(output) => {
                let wrong = grid.cells().iter().zip(output.cells()).filter(|(a, b)| a != b).count();
                format!("gets {wrong} of {} cells wrong", output.cells().len())
            }
            Ok(grid) => format!("gives {} cells in place of {}", size(&grid), size(output)),
            Err(error) => format!("fails:\n{error}"),
        };
        return Ok(Some(format!("on train{i}_inp it {fault}")));
    }
    Ok(None)
}

/// The variables that the tool, and the graded program too, start with.
pub fn puzzle_variables(puzzle: &Puzzle) -> Map<String, Value> {
    let mut variables = Map::new();
    for (i, pair) in puzzle.train.iter().enumerate() {
        variables.insert(format!("train{i}_inp"), json!(pair.input));
        variables.insert(format!("train{i}_out"), json!(pair.output));
    }
    for (i, input) in puzzle.test_inputs.iter().enumerate() {
        variables.insert(format!("test{i}_inp"), json!(input));
    }
    let test: Vec<Value> = puzzle.test_inputs.iter().map(|input| json!({"input": input})).collect();
    variables.insert("puzzle".to_owned(), json!({"train": puzzle.train, "test": test}));
    variables
}

struct Runner<'a> {
    session: Session<'a>,
    program: &'a str,
    /// How running the program's top level went. `None` before that, and after a crash.
    defined: Option<Result<(), String>>,
}

impl<'a> Runner<'a> {
    fn new(sandbox: &'a Sandbox, program: &'a str, puzzle: &Puzzle) -> Self {
        // Not `__main__`: a demonstration under that guard is no part of the answer.
        let start = Start { variables: puzzle_variables(puzzle), seed: 0, module_name: "answer" };
        Self { session: sandbox.session(start), program, defined: None }
    }

    fn apply(&mut self, input: &Grid) -> Result<Result<Grid, String>> {
        if self.defined.is_none() {
            self.defined = Some(self.session.run(self.program)?.result.map(drop));
        }
        if let Some(Err(error)) = &self.defined {
            return Ok(Err(error.clone()));
        }
        let outcome = self.session.call(function_of(self.program).unwrap_or("transform"), input)?;
        if outcome.variables_lost {
            self.defined = None;
        }
        let grid =
            |value| Grid::from_json(&value).map_err(|cause| format!("invalid result: {cause}"));
        Ok(outcome.result.and_then(grid))
    }
}
