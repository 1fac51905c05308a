//! Draws puzzles from generator programs, and rejects the faulty ones. A generator program is a
//! Python file that defines `generate_inputs(split)` and `transform(grid)`. It runs in the sandbox.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_data::files::{Fingerprint, bad_input, read_text};
use arc_data::puzzles::{Grid, Pair, Problem, Puzzle, PuzzleTask, TaskIndex};
use arc_data::traces::Rejection;
use arc_sandbox::{Sandbox, Session, Start};
use serde_json::Value;

const MAX_INPUTS_PER_SPLIT: usize = 10;

/// A puzzle, or the reason why it was rejected.
pub type Drawn = Result<PuzzleTask, Rejection>;

/// A generator program.
#[derive(Clone, Debug)]
pub struct Program {
    /// The first part of the id of each puzzle that the program draws.
    pub name: String,
    pub source: String,
}

impl Program {
    /// Reads one file, or all `.py` files of a folder in the order of their names. In a folder,
    /// names that start with `.` or `_` are skipped.
    pub fn read_all(path: &Path) -> Result<Vec<Self>> {
        let mut files: Vec<PathBuf> = match fs::read_dir(path) {
            Ok(entries) => entries
                .flatten()
                .map(|entry| entry.path())
                .filter(|file| is_program(file))
                .collect(),
            Err(_) => vec![path.to_owned()],
        };
        if files.is_empty() {
            let message = format!("{} has no .py file", path.display());
            return Err(bad_input(
                message,
                "docs/puzzles.md shows how to write a generator program",
            ));
        }
        files.sort();
        files.iter().map(|file| Self::read(file)).collect()
    }

    fn read(file: &Path) -> Result<Self> {
        let name = file.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        Ok(Self { name, source: read_text(file)? })
    }

    /// Draws the puzzle with this seed and number. An `Err` is a failure of the sandbox.
    pub fn draw(&self, sandbox: &Sandbox, seed: u64, number: usize) -> Result<Drawn> {
        let id = format!("{}-{seed}-{number}", self.name);
        match self.draw_and_check(sandbox, id) {
            Ok(task) => Ok(Ok(task)),
            Err(Fault::Program(rejection)) => Ok(Err(rejection)),
            Err(Fault::Sandbox(error)) => Err(error),
        }
    }

    fn draw_and_check(&self, sandbox: &Sandbox, id: String) -> Result<PuzzleTask, Fault> {
        let seed = Fingerprint::default().add(&id).number();
        let mut session = self.load(sandbox, seed)?;
        let inputs = generate_inputs(&mut session)?;
        let mut pairs = Vec::new();
        for input in inputs.train.iter().chain(&inputs.test) {
            pairs.push(Pair { input: input.clone(), output: transform(&mut session, input)? });
        }

        self.check_determinism(sandbox, seed, &pairs)?;
        let test = pairs.split_off(inputs.train.len());
        let train = pairs;
        check_not_trivial(&train, &test)?;

        let answers = test.into_iter().map(|pair| pair.output).collect();
        Ok(PuzzleTask { id, puzzle: Puzzle { train, test_inputs: inputs.test }, answers })
    }

    /// Runs the program again in fresh interpreters, which must reproduce `pairs`.
    fn check_determinism(&self, sandbox: &Sandbox, seed: u64, pairs: &[Pair]) -> Result<(), Fault> {
        let repeated = generate_inputs(&mut self.load(sandbox, seed)?)?;
        let repeated_inputs = repeated.train.iter().chain(&repeated.test);
        if repeated_inputs.ne(pairs.iter().map(|pair| &pair.input)) {
            return reject("not deterministic", "the same seed gives other inputs");
        }

        // `transform` must work as a solver's program would: without `generate_inputs` having run,
        // with another seed, and on the inputs in another order.
        let mut session = self.load(sandbox, !seed)?;
        for pair in pairs.iter().rev() {
            if !transform(&mut session, &pair.input).is_ok_and(|output| output == pair.output) {
                return reject("not deterministic", "`transform` depends on more than its grid");
            }
        }
        Ok(())
    }

    fn load<'a>(&self, sandbox: &'a Sandbox, seed: u64) -> Result<Session<'a>, Fault> {
        let mut session =
            sandbox.session(Start { seed, module_name: "puzzle", ..Start::default() });
        reject_if_raised(session.run(&self.source)?.result)?;
        Ok(session)
    }
}

fn is_program(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    name.ends_with(".py") && !name.starts_with(['.', '_'])
}

/// Rejects a puzzle that copies its inputs, has a constant output, or repeats an input.
fn check_not_trivial(train: &[Pair], test: &[Pair]) -> Result<(), Fault> {
    let is_identity = |pairs: &[Pair]| pairs.iter().all(|pair| pair.input == pair.output);
    if is_identity(train) || is_identity(test) {
        return reject("identity", "the training or the test outputs equal their inputs");
    }
    if train.iter().all(|pair| pair.output == train[0].output) {
        return reject("constant", "all training outputs are the same");
    }
    let distinct_inputs: HashSet<&Grid> =
        train.iter().chain(test).map(|pair| &pair.input).collect();
    if distinct_inputs.len() < train.len() + test.len() {
        return reject("duplicate", "two of its inputs are the same");
    }
    Ok(())
}

/// A filter that admits a puzzle only if it overlaps no puzzle that was admitted before.
#[derive(Default)]
pub struct Novelty(TaskIndex);

impl Novelty {
    /// Returns the puzzle if it is new, and otherwise rejects it as a duplicate.
    pub fn admit(&mut self, task: PuzzleTask) -> Drawn {
        let problem = Problem::from(&task);
        if let Some(other) = self.0.each_overlap(&problem).next() {
            return Err(Rejection::new("duplicate", format!("it overlaps {}", other.id)));
        }
        self.0.add(&problem);
        Ok(task)
    }
}

/// Why no puzzle was drawn, by whose fault it is.
enum Fault {
    Program(Rejection),
    Sandbox(anyhow::Error),
}

impl From<anyhow::Error> for Fault {
    fn from(error: anyhow::Error) -> Self {
        Self::Sandbox(error)
    }
}

fn reject<T>(reason: &'static str, detail: impl Into<String>) -> Result<T, Fault> {
    Err(Fault::Program(Rejection::new(reason, detail)))
}

/// Turns a Python exception into a rejection that quotes the traceback's last line.
fn reject_if_raised(result: Result<Value, String>) -> Result<Value, Fault> {
    result.or_else(|error| reject("invalid", error.lines().last().unwrap_or_default()))
}

struct Inputs {
    train: Vec<Grid>,
    test: Vec<Grid>,
}

fn generate_inputs(session: &mut Session) -> Result<Inputs, Fault> {
    let train = generate_split(session, "train", 2)?;
    let test = generate_split(session, "test", 1)?;
    Ok(Inputs { train, test })
}

fn generate_split(
    session: &mut Session,
    split: &str,
    min_inputs: usize,
) -> Result<Vec<Grid>, Fault> {
    let call = format!("`generate_inputs(\"{split}\")`");
    let value = reject_if_raised(session.call("generate_inputs", &split)?.result)?;

    let allowed_counts = min_inputs..=MAX_INPUTS_PER_SPLIT;
    let Some(items) = value.as_array().filter(|items| allowed_counts.contains(&items.len())) else {
        let detail =
            format!("{call} must give a list of {min_inputs} to {MAX_INPUTS_PER_SPLIT} grids");
        return reject("invalid", detail);
    };
    let grids: Result<Vec<Grid>, String> = items.iter().map(Grid::from_json).collect();
    grids.or_else(|cause| reject("invalid", format!("{call}: {cause}")))
}

fn transform(session: &mut Session, input: &Grid) -> Result<Grid, Fault> {
    let value = reject_if_raised(session.call("transform", input)?.result)?;
    Grid::from_json(&value).or_else(|cause| reject("invalid", format!("`transform`: {cause}")))
}
