//! Puzzles that are Python programs, with `generate_inputs(split)` and `transform(grid)`.

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use anyhow::Result;
use arc_data::files::{Fingerprint, bad_input, read_text};
use arc_data::puzzles::{Grid, Pair, Problem, Puzzle, Task, TaskIndex};
use arc_data::traces::Rejection;
use arc_sandbox::{Sandbox, Session, Start};
use serde_json::Value;

/// The most inputs of one split.
const MOST_INPUTS: usize = 10;

/// A puzzle, or why there is none.
pub type Drawn = Result<Task, Rejection>;

#[derive(Clone, Debug)]
pub struct Program {
    /// It begins the ids of its puzzles.
    pub name: String,
    pub source: String,
}

impl Program {
    /// The `.py` files of a folder in the order of their names, or one such file.
    pub fn read_all(path: &Path) -> Result<Vec<Self>> {
        let is_program = |path: &Path| {
            let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
            name.ends_with(".py") && !name.starts_with(['.', '_'])
        };
        let mut files = match fs::read_dir(path) {
            Ok(entries) => entries.flatten().map(|e| e.path()).filter(|p| is_program(p)).collect(),
            Err(_) => vec![path.to_owned()],
        };
        if files.is_empty() {
            let message = format!("{} has no .py file", path.display());
            return Err(bad_input(message, "docs/puzzles.md shows one"));
        }
        files.sort();
        let read = |file: &std::path::PathBuf| {
            Ok(Self {
                name: file.file_stem().unwrap_or_default().to_string_lossy().into_owned(),
                source: read_text(file)?,
            })
        };
        files.iter().map(read).collect()
    }

    /// Its puzzle of that number. An `Err` is a failure of the sandbox.
    pub fn draw(&self, sandbox: &Sandbox, seed: u64, number: usize) -> Result<Drawn> {
        let id = format!("{}-{seed}-{number}", self.name);
        match self.examine(sandbox, id) {
            Ok(task) => Ok(Ok(task)),
            Err(Fault::Its(rejection)) => Ok(Err(rejection)),
            Err(Fault::Ours(error)) => Err(error),
        }
    }

    fn examine(&self, sandbox: &Sandbox, id: String) -> Result<Task, Fault> {
        let seed = Fingerprint::default().add(&id).number();
        let mut first = self.load(sandbox, seed)?;
        let [train, test] = inputs(&mut first)?;
        let all: Vec<&Grid> = train.iter().chain(&test).collect();
        let mut outputs =
            all.iter().map(|input| output(&mut first, input)).collect::<Result<Vec<_>, _>>()?;

        if inputs(&mut self.load(sandbox, seed)?)?.concat().iter().ne(all.iter().copied()) {
            return reject("not deterministic", "the same seed gives other inputs");
        }
        // As a solver would have it: no inputs drawn, other randomness, another order.
        let mut fresh = self.load(sandbox, !seed)?;
        for (input, expected) in all.iter().zip(&outputs).rev() {
            if output(&mut fresh, input).ok().as_ref() != Some(expected) {
                return reject("not deterministic", "`transform` depends on more than its grid");
            }
        }
        let is_unchanged = |from: usize, to: usize| (from..to).all(|i| *all[i] == outputs[i]);
        if is_unchanged(0, train.len()) || is_unchanged(train.len(), all.len()) {
            return reject("identity", "the training or the test outputs equal their inputs");
        }
        if outputs[..train.len()].iter().all(|output| *output == outputs[0]) {
            return reject("constant", "all training outputs are the same");
        }
        if all.iter().collect::<HashSet<_>>().len() < all.len() {
            return reject("duplicate", "two of its inputs are the same");
        }
        let answers = outputs.split_off(train.len());
        let train = train.into_iter().zip(outputs).map(|(input, output)| Pair { input, output });
        Ok(Task { id, puzzle: Puzzle { train: train.collect(), test_inputs: test }, answers })
    }

    fn load<'a>(&self, sandbox: &'a Sandbox, seed: u64) -> Result<Session<'a>, Fault> {
        let mut session =
            sandbox.session(Start { seed, module_name: "puzzle", ..Start::default() });
        value_of(session.run(&self.source)?.result)?;
        Ok(session)
    }
}

/// Passes each puzzle only if it overlaps none that it has passed before.
#[derive(Default)]
pub struct Novelty(TaskIndex);

impl Novelty {
    /// The puzzle, or that it is a duplicate.
    pub fn admit(&mut self, task: Task) -> Drawn {
        let challenge = Problem::from(&task);
        if let Some(other) = self.0.each_overlap(&challenge).next() {
            return Err(Rejection::new("duplicate", format!("it overlaps {}", other.id)));
        }
        self.0.add(&challenge);
        Ok(task)
    }
}

enum Fault {
    Its(Rejection),
    Ours(anyhow::Error),
}

impl From<anyhow::Error> for Fault {
    fn from(error: anyhow::Error) -> Self {
        Self::Ours(error)
    }
}

fn reject<T>(reason: &'static str, detail: impl Into<String>) -> Result<T, Fault> {
    Err(Fault::Its(Rejection::new(reason, detail)))
}

fn value_of(result: Result<Value, String>) -> Result<Value, Fault> {
    result.or_else(|error| reject("invalid", error.lines().last().unwrap_or_default()))
}

fn inputs(session: &mut Session) -> Result<[Vec<Grid>; 2], Fault> {
    let mut of_split = |split: &str, least: usize| {
        let call = format!("`generate_inputs(\"{split}\")`");
        let value = value_of(session.call("generate_inputs", &split)?.result)?;
        let Some(grids) =
            value.as_array().filter(|grids| (least..=MOST_INPUTS).contains(&grids.len()))
        else {
            let detail = format!("{call} must give a list of {least} to {MOST_INPUTS} grids");
            return reject("invalid", detail);
        };
        let grids: Result<Vec<Grid>, String> = grids.iter().map(Grid::from_json).collect();
        grids.or_else(|cause| reject("invalid", format!("{call}: {cause}")))
    };
    Ok([of_split("train", 2)?, of_split("test", 1)?])
}

fn output(session: &mut Session, input: &Grid) -> Result<Grid, Fault> {
    let value = value_of(session.call("transform", input)?.result)?;
    Grid::from_json(&value).or_else(|cause| reject("invalid", format!("`transform`: {cause}")))
}
