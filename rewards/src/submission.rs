//! Kaggle's `submission.json`: `{ID: [{"attempt_1": GRID, "attempt_2": GRID}, ...]}`, with an
//! entry in each list for each test input. ARC Prize's benchmark has a file `ID.json` for each list,
//! and wraps each grid as `{"answer": GRID, "metadata": {"pair_index": ...}}`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use arc_data::files::{bad_input, data_files, parse_json, read_text, write_file};
use arc_data::puzzles::{Grid, Task};
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use crate::choice::Guesses;
use crate::score::{ATTEMPTS, task_score};
use crate::statistics::Estimate;

const KEYS: [&str; ATTEMPTS] = ["attempt_1", "attempt_2"];
const LAYOUT: &str =
    r#"a submission is {"TASK": [{"attempt_1": GRID, "attempt_2": GRID}, ...], ...}"#;

/// The grids that are handed in, by task id.
#[derive(Clone, Debug, Default)]
pub struct Submission {
    /// By task id.
    pub guesses: BTreeMap<String, Guesses>,
    /// What was amiss in the file that it was read from. Such an attempt counts as wrong.
    pub flaws: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Scored {
    /// The mean over all tasks, from 0 to 1.
    pub score: f64,
    pub tasks: usize,
    /// Those with every test output right.
    pub solved: usize,
    pub score_interval: [f64; 2],
    /// The tasks that the submission lacks. They count 0.
    pub missing: Vec<String>,
    /// Its ids that are no task's.
    pub unknown: Vec<String>,
    /// The tasks for which it has another number of entries than they have test inputs.
    pub miscounted: Vec<String>,
}

impl Submission {
    /// Reads a file, or a folder with one for each task. A bad grid is a flaw; a file of another
    /// shape is an error.
    pub fn read(path: &Path) -> Result<Self> {
        let mut all = Self::default();
        // The benchmark writes its own scores beside the tasks' files.
        let is_scores = |file: &Path| file != path && file.ends_with("results.json");
        for file in data_files(path, &[])?.into_iter().filter(|file| !is_scores(file)) {
            let own = Self::read_file(&file)?;
            all.flaws.extend(own.flaws);
            for (id, guesses) in own.guesses {
                if all.guesses.insert(id.clone(), guesses).is_some() {
                    let message =
                        format!("{}: task {id} stands in another file too", file.display());
                    return Err(bad_input(message, "name the folder of one run"));
                }
            }
        }
        Ok(all)
    }

    /// A task at a time, as the limit on a value's size is one for a single record.
    fn read_file(file: &Path) -> Result<Self> {
        let (name, text) = (file.display().to_string(), read_text(file)?);
        let parse = |text: &str| {
            parse_json(text.as_bytes()).map_err(|cause| {
                bad_input(format!("{name}: {cause}"), "mend the file, or fetch it again")
            })
        };
        let Ok(tasks) = serde_json::from_str::<BTreeMap<String, &RawValue>>(&text) else {
            return match parse(&text)? {
                list @ Value::Array(_) => Self::from_json(
                    json!({file.file_stem().unwrap_or_default().to_string_lossy(): list}),
                    &name,
                ),
                other => Self::from_json(other, &name),
            };
        };
        let mut all = Self::default();
        for (id, entries) in tasks {
            let own = Self::from_json(Map::from_iter([(id, parse(entries.get())?)]).into(), &name)?;
            all.guesses.extend(own.guesses);
            all.flaws.extend(own.flaws);
        }
        Ok(all)
    }

    /// From what a file would hold. Errors call it `name`.
    pub fn from_json(value: Value, name: &str) -> Result<Self> {
        let refuse = |cause: &str| bad_input(format!("{name}: {cause}"), LAYOUT);
        let Value::Object(tasks) = value else {
            return Err(refuse("it is no JSON object"));
        };
        let mut submission = Self::default();
        for (id, entries) in tasks {
            let has_attempts =
                |entry: &Value| entry.is_null() || KEYS.iter().any(|key| entry.get(key).is_some());
            let Some(entries) =
                entries.as_array().filter(|entries| entries.iter().all(has_attempts))
            else {
                return Err(refuse(&format!("task {id} has no list of attempts")));
            };
            let entries = by_test_input(entries);
            let mut grid = |key: &str, (input, entry): (usize, &&Value)| {
                let flaw = |cause| {
                    submission.flaws.push(format!("task {id}, test {input}, {key}: {cause}"));
                };
                let given = entry.get(key).map(|attempt| attempt.get("answer").unwrap_or(attempt));
                let given = given.filter(|grid| !grid.is_null());
                given.and_then(|grid| Grid::from_json(grid).map_err(flaw).ok())
            };
            let guesses =
                KEYS.map(|key| entries.iter().enumerate().map(|entry| grid(key, entry)).collect());
            submission.guesses.insert(id, guesses);
        }
        Ok(submission)
    }

    /// Writes the file. Kaggle wants both attempts, so a missing one is its sample's blank grid.
    pub fn write(&self, path: &Path) -> Result<()> {
        let entry = |guesses: &Guesses, input: usize| -> Map<String, Value> {
            let grid = |grids: &Vec<Option<Grid>>| {
                grids[input].as_ref().map_or(json!([[0, 0], [0, 0]]), |g| json!(g))
            };
            KEYS.map(str::to_owned).into_iter().zip(guesses.iter().map(grid)).collect()
        };
        let entries =
            |guesses: &Guesses| (0..guesses[0].len()).map(|input| entry(guesses, input)).collect();
        let tasks: BTreeMap<_, Vec<_>> =
            self.guesses.iter().map(|(id, guesses)| (id, entries(guesses))).collect();
        write_file(path, serde_json::to_string(&tasks)? + "\n")
    }

    pub fn score(&self, tasks: &[Task]) -> Scored {
        let (mut scores, mut missing, mut miscounted) = (Vec::new(), Vec::new(), Vec::new());
        let mut unknown: BTreeMap<_, _> = self.guesses.iter().collect();
        for task in tasks {
            let guesses = unknown.remove(&task.id);
            match guesses {
                None => missing.push(task.id.clone()),
                Some([first, _]) if first.len() != task.answers.len() => {
                    miscounted.push(task.id.clone());
                }
                Some(_) => {}
            }
            scores.push(
                guesses.map_or(0.0, |[first, second]| task_score(&task.answers, &[first, second])),
            );
        }
        let Estimate { mean, low, high } = Estimate::of_scores(&scores);
        Scored {
            score: mean,
            tasks: tasks.len(),
            solved: scores.iter().filter(|score| **score == 1.0).count(),
            score_interval: [low, high],
            missing,
            unknown: unknown.into_keys().cloned().collect(),
            miscounted,
        }
    }
}

/// The benchmark leaves out a test input without any attempt, and numbers the others.
fn by_test_input(entries: &[Value]) -> Vec<&Value> {
    /// Past this, a number is taken for a mistake.
    const MOST: u64 = 1000;
    let mut ordered = Vec::new();
    for (place, entry) in entries.iter().enumerate() {
        let number = KEYS.iter().find_map(|key| entry[key]["metadata"]["pair_index"].as_u64());
        let place = number.filter(|number| *number < MOST).map_or(place, |number| number as usize);
        ordered.resize(ordered.len().max(place + 1), &Value::Null);
        ordered[place] = entry;
    }
    ordered
}
