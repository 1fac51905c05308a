//! Reads, writes and scores submissions. Two layouts are read, and the first is written:
//!
//! - Kaggle's `submission.json` is `{ID: [{"attempt_1": GRID, "attempt_2": GRID}, ...]}`, with one
//!   entry in a task's list for each test input.
//! - ARC Prize's benchmark has a file `ID.json` with each task's list, and wraps each grid as
//!   `{"answer": GRID, "metadata": {"pair_index": ...}}`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use arc_data::files::{bad_input, data_files, parse_json, read_text, write_file};
use arc_data::puzzles::{Grid, PuzzleTask};
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use crate::choice::Guesses;
use crate::score::{ATTEMPTS, task_score};
use crate::statistics::Estimate;

const ATTEMPT_KEYS: [&str; ATTEMPTS] = ["attempt_1", "attempt_2"];
const LAYOUT_HINT: &str =
    r#"a submission is {"TASK": [{"attempt_1": GRID, "attempt_2": GRID}, ...], ...}"#;

/// Kaggle needs a grid for every attempt, so a missing one is written as this.
const BLANK: [[u8; 2]; 2] = [[0, 0], [0, 0]];

/// A `pair_index` of this size or more is taken to be a mistake, and is ignored.
const PAIR_INDEX_LIMIT: u64 = 1000;

/// The submitted grids for a set of tasks.
#[derive(Clone, Debug, Default)]
pub struct Submission {
    /// Each task's grids, by task id.
    pub guesses: BTreeMap<String, Guesses>,
    /// A message for each attempt that was read but is not a valid grid. Such attempts are wrong.
    pub flaws: Vec<String>,
}

/// The official score of a submission, and where the submission does not match the tasks.
#[derive(Clone, Debug, Serialize)]
pub struct Scored {
    /// The mean over all tasks, from 0 to 1.
    pub score: f64,
    pub tasks: usize,
    /// The number of tasks with every test output right.
    pub solved: usize,
    /// The 95% confidence interval of `score`.
    pub score_interval: [f64; 2],
    /// The ids of tasks that the submission lacks. They score 0.
    pub missing: Vec<String>,
    /// The ids in the submission that match no task.
    pub unknown: Vec<String>,
    /// The ids of tasks whose number of entries differs from their number of test inputs.
    pub miscounted: Vec<String>,
}

impl Submission {
    /// Reads a file, or a folder with a file for each task. An invalid grid is only noted in
    /// [`Self::flaws`], but a file with another layout is an error.
    pub fn read(path: &Path) -> Result<Self> {
        let mut submission = Self::default();
        for file in data_files(path, &[])? {
            // The benchmark writes its own scores beside the tasks' files.
            if file != path && file.ends_with("results.json") {
                continue;
            }

            let part = Self::read_file(&file)?;
            submission.flaws.extend(part.flaws);
            for (id, guesses) in part.guesses {
                if submission.guesses.insert(id.clone(), guesses).is_some() {
                    let message = format!("{}: task {id} is also in another file", file.display());
                    return Err(bad_input(message, "name the folder of one run"));
                }
            }
        }
        Ok(submission)
    }

    fn read_file(file: &Path) -> Result<Self> {
        let name = file.display().to_string();
        let text = read_text(file)?;
        let parse = |text: &str| {
            parse_json(text.as_bytes()).map_err(|cause| {
                bad_input(format!("{name}: {cause}"), "fix the file, or fetch it again")
            })
        };

        let Ok(tasks) = serde_json::from_str::<BTreeMap<String, &RawValue>>(&text) else {
            let mut value = parse(&text)?;
            if value.is_array() {
                // This is a file of the benchmark, which is named after its task.
                let id = file.file_stem().unwrap_or_default().to_string_lossy();
                value = json!({id: value});
            }
            return Self::from_json(value, &name);
        };

        // Tasks are parsed one at a time, because the size limit of `parse_json` suits one record.
        let mut submission = Self::default();
        for (id, entries) in tasks {
            submission.add_task(id, &parse(entries.get())?, &name)?;
        }
        Ok(submission)
    }

    /// Reads a submission in Kaggle's layout. Error messages refer to it as `name`.
    pub fn from_json(value: Value, name: &str) -> Result<Self> {
        let Value::Object(tasks) = value else {
            let message = format!("{name}: the submission is not a JSON object");
            return Err(bad_input(message, LAYOUT_HINT));
        };

        let mut submission = Self::default();
        for (id, entries) in tasks {
            submission.add_task(id, &entries, name)?;
        }
        Ok(submission)
    }

    /// Adds a task from its list of entries. Error messages refer to the submission as `name`.
    fn add_task(&mut self, id: String, entries: &Value, name: &str) -> Result<()> {
        let Some(entries) = entries.as_array().filter(|entries| entries.iter().all(is_entry))
        else {
            return Err(bad_input(
                format!("{name}: task {id} has no list of attempts"),
                LAYOUT_HINT,
            ));
        };
        let entries = order_by_test_input(entries);

        let mut guesses = Guesses::default();
        for (key, grids) in ATTEMPT_KEYS.into_iter().zip(&mut guesses) {
            for (input, entry) in entries.iter().enumerate() {
                match read_grid(&entry[key]) {
                    Ok(grid) => grids.push(grid),
                    Err(cause) => {
                        self.flaws.push(format!("task {id}, test {input}, {key}: {cause}"));
                        grids.push(None);
                    }
                }
            }
        }
        self.guesses.insert(id, guesses);
        Ok(())
    }

    /// Turns the blank grids that [`Self::write`] wrote back into missing attempts.
    pub fn without_blanks(mut self) -> Self {
        for attempt in self.guesses.values_mut().flatten().flatten() {
            attempt.take_if(|grid| json!(grid) == json!(BLANK));
        }
        self
    }

    /// Writes Kaggle's `submission.json`.
    pub fn write(&self, path: &Path) -> Result<()> {
        let mut tasks = BTreeMap::new();
        for (id, guesses) in &self.guesses {
            let inputs = guesses[0].len();
            let entries: Vec<_> = (0..inputs).map(|input| kaggle_entry(guesses, input)).collect();
            tasks.insert(id, entries);
        }
        write_file(path, serde_json::to_string(&tasks)? + "\n")
    }

    /// The official score on `tasks`.
    pub fn score(&self, tasks: &[PuzzleTask]) -> Scored {
        let mut scores = Vec::new();
        let mut missing = Vec::new();
        let mut miscounted = Vec::new();
        let mut unmatched: BTreeMap<_, _> = self.guesses.iter().collect();
        for task in tasks {
            let Some([first, second]) = unmatched.remove(&task.id) else {
                missing.push(task.id.clone());
                scores.push(0.0);
                continue;
            };
            if first.len() != task.answers.len() {
                miscounted.push(task.id.clone());
            }
            scores.push(task_score(&task.answers, &[first, second]));
        }

        let Estimate { mean, low, high } = Estimate::of_scores(&scores);
        Scored {
            score: mean,
            tasks: tasks.len(),
            solved: scores.iter().filter(|score| **score == 1.0).count(),
            score_interval: [low, high],
            missing,
            unknown: unmatched.into_keys().cloned().collect(),
            miscounted,
        }
    }
}

/// Whether `value` can be the entry for a test input: null, or an object with an attempt.
fn is_entry(value: &Value) -> bool {
    value.is_null() || ATTEMPT_KEYS.iter().any(|key| value.get(key).is_some())
}

/// Puts each entry at the index of its test input, with null in the gaps. The benchmark omits a
/// test input that has no attempt, and gives the other entries a `pair_index`.
fn order_by_test_input(entries: &[Value]) -> Vec<&Value> {
    let mut ordered = Vec::new();
    for (position, entry) in entries.iter().enumerate() {
        let pair_index =
            ATTEMPT_KEYS.iter().find_map(|key| entry[key]["metadata"]["pair_index"].as_u64());
        let index = match pair_index {
            Some(index) if index < PAIR_INDEX_LIMIT => index as usize,
            _ => position,
        };

        if ordered.len() <= index {
            ordered.resize(index + 1, &Value::Null);
        }
        ordered[index] = entry;
    }
    ordered
}

/// The grid of an attempt in either layout. `None` if the attempt is null.
fn read_grid(attempt: &Value) -> Result<Option<Grid>, String> {
    let grid = attempt.get("answer").unwrap_or(attempt);
    if grid.is_null() {
        return Ok(None);
    }
    Grid::from_json(grid).map(Some)
}

/// Kaggle requires both attempts, so a missing grid becomes the blank grid of its sample
/// submission.
fn kaggle_entry(guesses: &Guesses, input: usize) -> Map<String, Value> {
    let mut entry = Map::new();
    for (key, grids) in ATTEMPT_KEYS.into_iter().zip(guesses) {
        let grid = match &grids[input] {
            Some(grid) => json!(grid),
            None => json!(BLANK),
        };
        entry.insert(key.to_owned(), grid);
    }
    entry
}
