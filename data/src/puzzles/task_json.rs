//! Parses one task from its JSON value. The errors name the part of the task that is wrong, and the
//! caller adds the task's id and location.

use anyhow::Result;
use serde_json::{Value, json};

use crate::files::{bad_input, parse_json};
use crate::puzzles::grid::Grid;
use crate::puzzles::task::{Pair, Problem, Puzzle};

/// The hint for any task that cannot be parsed.
pub(crate) const LAYOUT_HINT: &str =
    r#"a task is {"train": [{"input": GRID, "output": GRID}, ...], "test": [...]}"#;

impl Problem {
    /// The inverse of [`Problem::to_json`]. A task without an `id` gets an empty id.
    pub fn from_json(task: &Value) -> Result<Self> {
        let id = task["id"].as_str().unwrap_or_default();
        parse_problem(id, task, None)
            .map_err(|cause| bad_input(format!("task {id}: {cause}"), LAYOUT_HINT))
    }
}

/// Parses a task with its answers, if it has any. `solutions` is the task's entry in a Kaggle
/// solutions file, and takes precedence over the task's own test outputs.
pub(crate) fn parse_problem(
    id: &str,
    task: &Value,
    solutions: Option<&Value>,
) -> Result<Problem, String> {
    let splits = Splits::from_task(task)?;
    let puzzle = splits.puzzle()?;
    let answers = splits.answers(solutions)?;
    Ok(Problem { id: id.to_owned(), puzzle, answers })
}

/// Parses a task and ignores its test outputs, even if they are invalid.
pub(crate) fn parse_without_answers(id: &str, task: &Value) -> Result<Problem, String> {
    let puzzle = Splits::from_task(task)?.puzzle()?;
    Ok(Problem { id: id.to_owned(), puzzle, answers: None })
}

/// The number of test inputs of a task that may be invalid, or 1 if the number cannot be told.
pub(crate) fn count_test_inputs(task: &Value) -> usize {
    pairs_of_split(task, "test").map_or(1, |pairs| pairs.len())
}

/// A task's train and test pairs, still as JSON.
struct Splits {
    train: Vec<Value>,
    test: Vec<Value>,
}

impl Splits {
    fn from_task(task: &Value) -> Result<Self, String> {
        let train = pairs_of_split(task, "train")?;

        // NeMo Gym has one row for each test input, with `test_input` in place of `test`.
        let test = if task["test"].is_null() && task["test_input"].is_array() {
            let output = task.get("expected_output").or_else(|| task.get("test_output"));
            vec![json!({"input": task["test_input"], "output": output})]
        } else {
            pairs_of_split(task, "test")?
        };
        Ok(Self { train, test })
    }

    fn puzzle(&self) -> Result<Puzzle, String> {
        let inputs = parse_grids(&self.train, "train", "input")?;
        let outputs = parse_grids(&self.train, "train", "output")?;
        let test_inputs = parse_grids(&self.test, "test", "input")?;

        let train =
            inputs.into_iter().zip(outputs).map(|(input, output)| Pair { input, output }).collect();
        Ok(Puzzle { train, test_inputs })
    }

    fn answers(&self, solutions: Option<&Value>) -> Result<Option<Vec<Grid>>, String> {
        if let Some(solutions) = solutions {
            return parse_solutions(solutions, self.test.len()).map(Some);
        }
        if self.test.iter().all(|pair| pair["output"].is_null()) {
            return Ok(None);
        }
        parse_grids(&self.test, "test", "output").map(Some)
    }
}

/// The pairs under the key `split`, which is `train` or `test`.
fn pairs_of_split(task: &Value, split: &str) -> Result<Vec<Value>, String> {
    let pairs = match &task[split] {
        // Tables often hold nested data as JSON text.
        Value::String(text) => {
            parse_json(text.as_bytes()).map_err(|cause| format!("`{split}`: {cause}"))?
        }
        other => other.clone(),
    };

    match pairs {
        Value::Array(pairs) if pairs.is_empty() => Err(format!("`{split}` is empty")),
        Value::Array(pairs) => Ok(pairs),
        Value::Null => Err(format!("`{split}` is missing")),
        _ => Err(format!("`{split}` is not a list of pairs")),
    }
}

/// Parses one side, `input` or `output`, of each pair. `split` is used only in error messages.
fn parse_grids(pairs: &[Value], split: &str, side: &str) -> Result<Vec<Grid>, String> {
    let mut grids = Vec::new();
    for (index, pair) in pairs.iter().enumerate() {
        if pair[side].is_null() {
            return Err(format!("{split}[{index}].{side} is missing"));
        }
        let grid = Grid::from_json(&pair[side])
            .map_err(|cause| format!("{split}[{index}].{side}: {cause}"))?;
        grids.push(grid);
    }
    Ok(grids)
}

/// Parses a task's entry in a Kaggle solutions file, which lists one grid for each test input.
fn parse_solutions(solutions: &Value, test_inputs: usize) -> Result<Vec<Grid>, String> {
    let Some(solutions) = solutions.as_array().filter(|list| list.len() == test_inputs) else {
        return Err(format!("the solutions file should list {test_inputs} grids"));
    };

    let mut grids = Vec::new();
    for (index, solution) in solutions.iter().enumerate() {
        let grid =
            Grid::from_json(solution).map_err(|cause| format!("solution {index}: {cause}"))?;
        grids.push(grid);
    }
    Ok(grids)
}
