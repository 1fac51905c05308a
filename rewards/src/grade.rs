use anyhow::Result;
use arc_puzzles::{Grid, Puzzle, Task};
use arc_sandbox::{Sandbox, Session, Start};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::answer::{extract_program, function_of};
use crate::score::task_score;

/// How a program did on a task.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Grade {
    /// The share of the test outputs that are exactly right.
    pub reward: f64,
    /// Whether it reproduces every training output.
    pub train_fit: bool,
    /// The first reason why a test input got no grid.
    pub error: Option<String>,
    /// Its grid for each test input.
    pub predictions: Vec<Option<Grid>>,
}

impl Grade {
    /// The grade of an episode that left no program to run.
    pub fn without_program(task: &Task, reason: &str) -> Self {
        let predictions = vec![None; task.answers.len()];
        Self { reward: 0.0, train_fit: false, error: Some(reason.to_owned()), predictions }
    }

    /// Whether every test output is right.
    pub fn is_solved(&self) -> bool {
        self.reward == 1.0
    }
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

/// Grades the program in a model's answer.
pub fn grade_answer(sandbox: &Sandbox, answer: &str, task: &Task) -> Result<Grade> {
    match extract_program(answer) {
        Some(program) => grade(sandbox, &program, task),
        None => Ok(Grade::without_program(task, "no code block defines `transform`")),
    }
}

/// Runs a program in a fresh interpreter. An `Err` is a failure of the sandbox, never a grade.
pub fn grade(sandbox: &Sandbox, program: &str, task: &Task) -> Result<Grade> {
    let mut runner = Runner::new(sandbox, program, &task.puzzle);
    let results = task.puzzle.test_inputs.iter().map(|input| runner.apply(input));
    let results: Vec<Result<Grid, String>> = results.collect::<Result<_>>()?;
    let mut train_fit = true;
    for pair in &task.puzzle.train {
        train_fit = train_fit && runner.apply(&pair.input)?.is_ok_and(|grid| grid == pair.output);
    }
    let error = results.iter().find_map(|result| result.clone().err());
    let predictions: Vec<Option<Grid>> = results.into_iter().map(Result::ok).collect();
    Ok(Grade { reward: task_score(&task.answers, &[&predictions]), train_fit, error, predictions })
}

/// Holds a [`Puzzle`]'s data and no [`Task`], so no answer can reach the session.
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
