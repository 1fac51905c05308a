//! Finds the tasks in a file or folder.
//!
//! A record of a file is one of three things: a task, an object that maps ids to tasks (Kaggle), or
//! one pair of a file that is a single task (RE-ARC).
//!
//! Normally one bad task fails the whole read, because a score over fewer tasks than the user
//! believes would be silently wrong. Only a submission continues without the bad task.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Map, Value, json};

use crate::files::{Place, Record, bad_input, data_files, read_json, read_records};
use crate::puzzles::task::{FORMAT_VERSION, Problem, PuzzleTask};
use crate::puzzles::task_json::{
    LAYOUT_HINT, count_test_inputs, parse_problem, parse_without_answers,
};

/// A task, or a part of a file, that could not be read as a puzzle.
#[derive(Clone, Debug)]
pub struct Unreadable {
    pub id: Option<String>,
    /// The number of test inputs, or 1 if the number cannot be told.
    pub test_inputs: usize,
    pub cause: String,
}

/// A task that was read, with its location for error messages.
pub(crate) struct Entry {
    pub(crate) problem: Problem,
    pub(crate) place: Place,
}

impl Entry {
    /// Fails if the task has no answers.
    pub(crate) fn into_task(self) -> Result<PuzzleTask> {
        let Problem { id, puzzle, answers } = self.problem;
        let Some(answers) = answers else {
            return Err(bad_input(
                format!("{}: task {id} has no test outputs", self.place),
                "give each test input an `output`, or put Kaggle's solutions file beside it",
            ));
        };
        Ok(PuzzleTask { id, puzzle, answers })
    }
}

/// How a [`Reader`] treats answers and bad tasks.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Mode {
    /// Answers are read, and the first bad task is an error.
    Strict,
    /// No test output is read, and bad tasks are collected in [`Reader::unreadable`].
    Submission,
}

/// Collects the tasks of one or more files.
pub(crate) struct Reader {
    mode: Mode,
    pub(crate) entries: Vec<Entry>,
    pub(crate) unreadable: Vec<Unreadable>,
}

/// The state of the file that a [`Reader`] is in the middle of.
struct TaskFile {
    /// The file's name without its extensions. Tasks without an id are named after the file.
    stem: String,
    /// The Kaggle solutions by task id. The map is empty if no solutions file was read.
    solutions: Map<String, Value>,
    /// How many tasks the reader had before this file.
    entries_before: usize,
    /// The train pairs so far, if the file is a list of pairs.
    pairs: Vec<Value>,
}

impl TaskFile {
    /// Refuses a task at `place` that follows pairs, because those pairs would be lost.
    fn check_no_pending_pairs(&self, place: &Place) -> Result<()> {
        if self.pairs.is_empty() {
            return Ok(());
        }
        let message = format!("{place}: it follows a list of pairs, but is not a pair");
        Err(bad_input(message, LAYOUT_HINT))
    }
}

impl Reader {
    pub(crate) fn new(mode: Mode) -> Self {
        Self { mode, entries: Vec::new(), unreadable: Vec::new() }
    }

    /// Reads a file, or every data file below a folder. Finding no task at all is an error.
    pub(crate) fn read_path(&mut self, path: &Path) -> Result<()> {
        let files = data_files(path, &[])?;
        let solutions_files: Vec<PathBuf> =
            files.iter().filter_map(|file| solutions_file_of(file)).collect();
        for file in &files {
            if !solutions_files.contains(file) {
                self.read_file(file)?;
            }
        }

        if self.entries.is_empty() {
            let message = match self.unreadable.first() {
                Some(task) => task.cause.clone(),
                None => format!("{} holds no tasks", path.display()),
            };
            return Err(bad_input(message, LAYOUT_HINT));
        }
        Ok(())
    }

    fn read_file(&mut self, path: &Path) -> Result<()> {
        let solutions = match solutions_file_of(path) {
            Some(solutions_file) if self.mode == Mode::Strict => read_json(&solutions_file)?,
            _ => Map::new(),
        };
        let mut file = TaskFile {
            stem: stem_of(path),
            solutions,
            entries_before: self.entries.len(),
            pairs: Vec::new(),
        };

        let mut records = read_records(path)?.enumerate().peekable();
        while let Some((index, record)) = records.next() {
            let is_last = records.peek().is_none();
            // A task that is alone in its file takes the file's name as its id.
            let id_from_file = (index == 0 && is_last).then(|| file.stem.clone());

            let value = match record.parse() {
                Ok(value) => value,
                Err(cause) => {
                    self.read_unparsed_record(&file, &record, id_from_file, &cause)?;
                    continue;
                }
            };

            let file_has_tasks = self.entries.len() > file.entries_before;
            if !file_has_tasks && is_pair(&value) {
                self.read_pair(&mut file, value, is_last, &record.place)?;
            } else {
                let default_id = id_from_file.unwrap_or_else(|| format!("{}-{index}", file.stem));
                self.read_tasks(&file, &value, default_id, &record.place)?;
            }
        }
        Ok(())
    }

    /// Reads one pair of a list of pairs. The last pair is the test, and completes the task.
    fn read_pair(
        &mut self,
        file: &mut TaskFile,
        pair: Value,
        is_last: bool,
        place: &Place,
    ) -> Result<()> {
        if !is_last {
            file.pairs.push(pair);
            return Ok(());
        }
        let task = json!({"train": std::mem::take(&mut file.pairs), "test": [pair]});
        self.add(&file.stem, &task, None, place)
    }

    /// Reads a record that is a task, or an object that maps ids to tasks.
    fn read_tasks(
        &mut self,
        file: &TaskFile,
        value: &Value,
        default_id: String,
        place: &Place,
    ) -> Result<()> {
        file.check_no_pending_pairs(place)?;

        if let Some(tasks) = value.as_object().filter(|object| is_keyed_by_id(object)) {
            for (id, task) in tasks {
                self.add(id, task, file.solutions.get(id), place)?;
            }
            return Ok(());
        }

        let id = match value.get("id").or_else(|| value.get("task_id")) {
            Some(Value::String(id)) => id.clone(),
            Some(Value::Number(id)) => id.to_string(),
            _ => default_id,
        };
        self.add(&id, value, None, place)
    }

    /// Handles a record that failed to parse because of `cause`. An object that maps ids to tasks
    /// may merely hold too many values to be parsed at once, so its tasks are parsed one by one.
    fn read_unparsed_record(
        &mut self,
        file: &TaskFile,
        record: &Record,
        id_from_file: Option<String>,
        cause: &str,
    ) -> Result<()> {
        let place = &record.place;
        let Some(tasks) = record.members().filter(|members| !members.contains_key("train")) else {
            let cause = format!("{place}: {cause}");
            return self.reject(Unreadable { id: id_from_file, test_inputs: 1, cause });
        };
        file.check_no_pending_pairs(place)?;

        for (id, task) in tasks {
            match task.parse() {
                Ok(task) => self.add(&id, &task, file.solutions.get(&id), place)?,
                Err(cause) => {
                    let cause = format!("{place}: {cause}");
                    self.reject(Unreadable { id: Some(id), test_inputs: 1, cause })?;
                }
            }
        }
        Ok(())
    }

    /// Parses one task and adds it. `solutions` is the task's entry in a Kaggle solutions file.
    pub(crate) fn add(
        &mut self,
        id: &str,
        task: &Value,
        solutions: Option<&Value>,
        place: &Place,
    ) -> Result<()> {
        if task["format_version"].as_u64().is_some_and(|version| version > FORMAT_VERSION) {
            let message = format!("{place}: task {id} was written by a newer arc-train");
            return Err(bad_input(message, "upgrade arc-train"));
        }

        let parsed = match self.mode {
            Mode::Strict => parse_problem(id, task, solutions),
            Mode::Submission => parse_without_answers(id, task),
        };
        match parsed {
            Ok(problem) => {
                self.entries.push(Entry { problem, place: place.clone() });
                Ok(())
            }
            Err(cause) => self.reject(Unreadable {
                id: Some(id.to_owned()),
                test_inputs: count_test_inputs(task),
                cause: format!("{place}: task {id}: {cause}"),
            }),
        }
    }

    /// Fails on a bad task or records it, depending on the mode.
    fn reject(&mut self, task: Unreadable) -> Result<()> {
        if self.mode == Mode::Strict {
            return Err(bad_input(task.cause, LAYOUT_HINT));
        }
        self.unreadable.push(task);
        Ok(())
    }
}

/// Whether a record is a bare input and output. RE-ARC stores each task as a list of such pairs.
fn is_pair(record: &Value) -> bool {
    record["train"].is_null() && record["input"].is_array() && record["output"].is_array()
}

/// Whether an object maps ids to tasks, as opposed to being a task itself.
fn is_keyed_by_id(object: &Map<String, Value>) -> bool {
    !object.contains_key("train") && object.values().any(|task| task.get("train").is_some())
}

/// A file's name without `.gz` and without its extension.
fn stem_of(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let name = name.strip_suffix(".gz").unwrap_or(&name);
    name.rsplit_once('.').map_or(name, |(stem, _)| stem).to_owned()
}

/// The solutions file that belongs to a challenges file, if there is one. Kaggle keeps the
/// answers of `*_challenges.json` in `*_solutions.json`.
pub(crate) fn solutions_file_of(path: &Path) -> Option<PathBuf> {
    let name = path.file_name()?.to_str()?;
    let (before, after) = name.rsplit_once("challenges")?;
    let solutions_file = path.with_file_name(format!("{before}solutions{after}"));
    solutions_file.is_file().then_some(solutions_file)
}
