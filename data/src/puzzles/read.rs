//! Finds the tasks in a file. One bad task fails the whole read: a score over fewer tasks than
//! the user believes would be wrong in silence. Only a submission goes on without it.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Map, Value, json};

use crate::files::{Place, bad_input, data_files, parse_json, read_json, read_records};
use crate::puzzles::grid::Grid;
use crate::puzzles::task::{FORMAT_VERSION, Pair, Problem, Puzzle, Task};

const LAYOUT: &str =
    r#"a task is {"train": [{"input": GRID, "output": GRID}, ...], "test": [...]}"#;

/// A task, or a part of a file, that is no puzzle.
#[derive(Clone, Debug)]
pub struct Unreadable {
    pub id: Option<String>,
    /// As far as that can be told, and at least 1.
    pub test_inputs: usize,
    pub cause: String,
}

#[derive(Default)]
pub(crate) struct Reader {
    pub(crate) entries: Vec<Entry>,
    /// If there is this list, bad tasks go into it, and no test output is read.
    pub(crate) unreadable: Option<Vec<Unreadable>>,
}

/// A task as its file has it, which may be without answers.
pub(crate) struct Entry {
    pub(crate) id: String,
    pub(crate) puzzle: Puzzle,
    pub(crate) answers: Option<Vec<Grid>>,
    pub(crate) place: Place,
}

impl Entry {
    pub(crate) fn into_task(self) -> Result<Task> {
        let Some(answers) = self.answers else {
            return Err(bad_input(
                format!("{}: task {} has no test outputs", self.place, self.id),
                "give each test input an `output`, or put Kaggle's solutions file beside it",
            ));
        };
        Ok(Task { id: self.id, puzzle: self.puzzle, answers })
    }
}

impl Problem {
    /// Undoes [`Problem::to_json`]. A task without an `id` gets an empty one.
    pub fn from_json(task: &Value) -> Result<Self> {
        let id = task["id"].as_str().unwrap_or_default().to_owned();
        let (puzzle, answers) = parse_task(task, None)
            .map_err(|cause| bad_input(format!("task {id}: {cause}"), LAYOUT))?;
        Ok(Self { id, puzzle, answers })
    }
}

impl Reader {
    /// Reads a file, or every data file below a folder.
    pub(crate) fn read_path(&mut self, path: &Path) -> Result<()> {
        let files = data_files(path, &[])?;
        let solutions: Vec<PathBuf> = files.iter().filter_map(|file| solutions_of(file)).collect();
        let mut files = files.iter().filter(|file| !solutions.contains(file));
        files.try_for_each(|file| self.read_file(file))?;
        if !self.entries.is_empty() {
            return Ok(());
        }
        let first = self.unreadable.iter().flatten().next().map(|task| task.cause.clone());
        Err(bad_input(first.unwrap_or(format!("{} holds no tasks", path.display())), LAYOUT))
    }

    fn read_file(&mut self, path: &Path) -> Result<()> {
        let solutions: Map<String, Value> = match (solutions_of(path), &self.unreadable) {
            (Some(solutions), None) => read_json(&solutions)?,
            _ => Map::new(),
        };
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let name = name.strip_suffix(".gz").unwrap_or(&name);
        let stem = name.rsplit_once('.').map_or(name, |(stem, _)| stem);
        let mut records = read_records(path)?.enumerate().peekable();
        let (earlier, mut pairs) = (self.entries.len(), Vec::new());
        while let Some((index, record)) = records.next() {
            let (place, is_last) = (&record.place, records.peek().is_none());
            let own_id = (index == 0 && is_last).then(|| stem.to_owned());
            let is_misplaced = || {
                bad_input(format!("{place}: it follows a list of pairs, and is no pair"), LAYOUT)
            };
            let value = match record.parse() {
                Ok(value) => value,
                // Tasks by their ids may hold too many values to be parsed at once.
                Err(cause) => {
                    match record.members().filter(|members| !members.contains_key("train")) {
                        None => self.refuse(own_id, 1, format!("{place}: {cause}"))?,
                        Some(_) if !pairs.is_empty() => return Err(is_misplaced()),
                        Some(tasks) => {
                            tasks.into_iter().try_for_each(|(id, task)| match task.parse() {
                                Ok(task) => self.add(id.clone(), &task, solutions.get(&id), place),
                                Err(cause) => self.refuse(Some(id), 1, format!("{place}: {cause}")),
                            })?;
                        }
                    }
                    continue;
                }
            };
            if self.entries.len() == earlier && is_pair(&value) {
                if is_last {
                    let task = json!({"train": std::mem::take(&mut pairs), "test": [value]});
                    self.add(stem.to_owned(), &task, None, place)?;
                } else {
                    pairs.push(value);
                }
                continue;
            }
            if !pairs.is_empty() {
                return Err(is_misplaced());
            }
            if let Some(tasks) = value.as_object().filter(|object| is_keyed_by_id(object)) {
                for (id, task) in tasks {
                    self.add(id.clone(), task, solutions.get(id), place)?;
                }
                continue;
            }
            let id = match ["id", "task_id"].into_iter().find_map(|key| value.get(key)) {
                Some(Value::String(id)) => id.clone(),
                Some(Value::Number(id)) => id.to_string(),
                _ => own_id.unwrap_or_else(|| format!("{stem}-{index}")),
            };
            self.add(id, &value, None, place)?;
        }
        Ok(())
    }

    pub(crate) fn add(
        &mut self,
        id: String,
        task: &Value,
        solutions: Option<&Value>,
        place: &Place,
    ) -> Result<()> {
        if task["format_version"].as_u64().is_some_and(|version| version > FORMAT_VERSION) {
            let message = format!("{place}: task {id} was written by a newer arc-train");
            return Err(bad_input(message, "upgrade arc-train"));
        }
        let parsed = match self.unreadable {
            None => parse_task(task, solutions),
            Some(_) => parse_puzzle(task).map(|(puzzle, _)| (puzzle, None)),
        };
        match parsed {
            Ok((puzzle, answers)) => {
                self.entries.push(Entry { id, puzzle, answers, place: place.clone() });
            }
            Err(cause) => {
                let cause = format!("{place}: task {id}: {cause}");
                self.refuse(Some(id), pairs(task, "test").map_or(1, |test| test.len()), cause)?;
            }
        }
        Ok(())
    }

    fn refuse(&mut self, id: Option<String>, test_inputs: usize, cause: String) -> Result<()> {
        let Some(list) = &mut self.unreadable else { return Err(bad_input(cause, LAYOUT)) };
        list.push(Unreadable { id, test_inputs, cause });
        Ok(())
    }
}

/// RE-ARC's file of a task is a list of these. The last is taken as the test.
fn is_pair(record: &Value) -> bool {
    record["train"].is_null() && record["input"].is_array() && record["output"].is_array()
}

fn is_keyed_by_id(object: &Map<String, Value>) -> bool {
    !object.contains_key("train") && object.values().any(|task| task.get("train").is_some())
}

/// Kaggle keeps the answers of `*_challenges.json` in `*_solutions.json`.
pub(crate) fn solutions_of(path: &Path) -> Option<PathBuf> {
    let (before, after) = path.file_name()?.to_str()?.rsplit_once("challenges")?;
    Some(path.with_file_name(format!("{before}solutions{after}"))).filter(|path| path.is_file())
}

fn parse_task(
    task: &Value,
    solutions: Option<&Value>,
) -> Result<(Puzzle, Option<Vec<Grid>>), String> {
    let (puzzle, test) = parse_puzzle(task)?;
    let answers = match solutions {
        Some(solutions) => Some(solution_grids(solutions, test.len())?),
        None if test.iter().all(|pair| pair["output"].is_null()) => None,
        None => Some(grids(&test, "test", "output")?),
    };
    Ok((puzzle, answers))
}

/// With its test pairs as they stand in the file.
fn parse_puzzle(task: &Value) -> Result<(Puzzle, Vec<Value>), String> {
    let train = pairs(task, "train")?;
    // NeMo Gym has a row for each test input.
    let test = match (&task["test"], &task["test_input"]) {
        (Value::Null, input @ Value::Array(_)) => {
            let output = ["expected_output", "test_output"].iter().find_map(|key| task.get(key));
            vec![json!({"input": input, "output": output})]
        }
        _ => pairs(task, "test")?,
    };
    let train = grids(&train, "train", "input")?.into_iter().zip(grids(&train, "train", "output")?);
    let train = train.map(|(input, output)| Pair { input, output }).collect();
    Ok((Puzzle { train, test_inputs: grids(&test, "test", "input")? }, test))
}

fn pairs(task: &Value, split: &str) -> Result<Vec<Value>, String> {
    let pairs = match &task[split] {
        // Tables often hold nested data as JSON text.
        Value::String(text) => {
            parse_json(text.as_bytes()).map_err(|e| format!("`{split}`: {e}"))?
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

fn grids(pairs: &[Value], split: &str, side: &str) -> Result<Vec<Grid>, String> {
    let grid = |(i, pair): (usize, &Value)| match &pair[side] {
        Value::Null => Err(format!("{split}[{i}].{side} is missing")),
        grid => Grid::from_json(grid).map_err(|cause| format!("{split}[{i}].{side}: {cause}")),
    };
    pairs.iter().enumerate().map(grid).collect()
}

fn solution_grids(solutions: &Value, expected: usize) -> Result<Vec<Grid>, String> {
    let solutions = solutions.as_array().filter(|grids| grids.len() == expected);
    let solutions = solutions.ok_or(format!("the solutions file should list {expected} grids"))?;
    let grid = |(i, grid)| Grid::from_json(grid).map_err(|cause| format!("solution {i}: {cause}"));
    solutions.iter().enumerate().map(grid).collect()
}
