//! Finds the tasks in a file. One bad task fails the whole read: a score over fewer tasks than
//! the user believes would be wrong in silence.

use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_files::{Place, bad_input, data_files, parse_json, read_json, read_records};
use serde_json::{Map, Value, json};

use crate::grid::Grid;
use crate::task::{FORMAT_VERSION, Pair, Problem, Puzzle, Task};

const LAYOUT: &str =
    r#"a task is {"train": [{"input": GRID, "output": GRID}, ...], "test": [...]}"#;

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

/// Reads a file, or every data file below a folder.
pub(crate) fn read_path(path: &Path) -> Result<Vec<Entry>> {
    let files = data_files(path, &[])?;
    let solutions: Vec<PathBuf> = files.iter().filter_map(|file| solutions_of(file)).collect();
    let mut entries = Vec::new();
    for file in files.iter().filter(|file| !solutions.contains(file)) {
        entries.extend(read_file(file)?);
    }
    if entries.is_empty() {
        return Err(bad_input(format!("{} holds no tasks", path.display()), LAYOUT));
    }
    Ok(entries)
}

fn read_file(path: &Path) -> Result<Vec<Entry>> {
    let solutions: Map<String, Value> = match solutions_of(path) {
        Some(solutions) => read_json(&solutions)?,
        None => Map::new(),
    };
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let name = name.strip_suffix(".gz").unwrap_or(&name);
    let stem = name.rsplit_once('.').map_or(name, |(stem, _)| stem);
    let mut records = read_records(path)?.enumerate().peekable();
    let (mut entries, mut pairs) = (Vec::new(), Vec::new());
    while let Some((index, record)) = records.next() {
        let place = &record.place;
        let refuse = |cause| bad_input(format!("{place}: {cause}"), LAYOUT);
        let is_misplaced = || refuse("it follows a list of pairs, and is no pair".to_owned());
        let value = match record.parse() {
            Ok(value) => value,
            // Tasks by their ids may hold too many values to be parsed at once.
            Err(cause) => {
                let tasks = record.members().filter(|members| !members.contains_key("train"));
                let tasks = tasks.ok_or_else(|| refuse(cause))?;
                if !pairs.is_empty() {
                    return Err(is_misplaced());
                }
                for (id, task) in tasks {
                    let task = task.parse().map_err(refuse)?;
                    entries.push(entry(id.clone(), &task, solutions.get(&id), place)?);
                }
                continue;
            }
        };
        if entries.is_empty() && is_pair(&value) {
            if records.peek().is_none() {
                let task = json!({"train": std::mem::take(&mut pairs), "test": [value]});
                entries.push(entry(stem.to_owned(), &task, None, place)?);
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
                entries.push(entry(id.clone(), task, solutions.get(id), place)?);
            }
            continue;
        }
        let id = match ["id", "task_id"].into_iter().find_map(|key| value.get(key)) {
            Some(Value::String(id)) => id.clone(),
            Some(Value::Number(id)) => id.to_string(),
            _ if index == 0 && records.peek().is_none() => stem.to_owned(),
            _ => format!("{stem}-{index}"),
        };
        entries.push(entry(id, &value, None, place)?);
    }
    Ok(entries)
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

pub(crate) fn entry(
    id: String,
    task: &Value,
    solutions: Option<&Value>,
    place: &Place,
) -> Result<Entry> {
    if task["format_version"].as_u64().is_some_and(|version| version > FORMAT_VERSION) {
        let message = format!("{place}: task {id} was written by a newer arc-train");
        return Err(bad_input(message, "upgrade arc-train"));
    }
    let (puzzle, answers) = parse_task(task, solutions)
        .map_err(|cause| bad_input(format!("{place}: task {id}: {cause}"), LAYOUT))?;
    Ok(Entry { id, puzzle, answers, place: place.clone() })
}

fn parse_task(
    task: &Value,
    solutions: Option<&Value>,
) -> Result<(Puzzle, Option<Vec<Grid>>), String> {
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
    let puzzle = Puzzle { train, test_inputs: grids(&test, "test", "input")? };
    let answers = match solutions {
        Some(solutions) => Some(solution_grids(solutions, test.len())?),
        None if test.iter().all(|pair| pair["output"].is_null()) => None,
        None => Some(grids(&test, "test", "output")?),
    };
    Ok((puzzle, answers))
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
