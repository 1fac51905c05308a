//! The native half of `arc_train.api`. Data crosses as JSON text, and that Python module gives it
//! types.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use arc_data::files::{bad_input, parse_json};
use arc_data::puzzles::{Problem, PuzzleTask};
use arc_data::traces::{
    EARLIER_SEGMENTS, Entry, ReadOptions, Rejection, read_traces, read_training_trace, to_record,
};
use arc_envs::puzzles::Harness;
use arc_jobs::curation::earlier_tokens;
use arc_masking::{ChatFamily, ChatFormat};
use arc_rewards::{Attempt, Submission, puzzle_variables};
use arc_sandbox::{Sandbox, Session, Start};
use arc_settings::Config;
use parking_lot::Mutex;
use pyo3::prelude::*;
use self_cell::self_cell;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::exceptions::in_rust;
use super::host;
use super::hub;
use super::reports;

pub(crate) fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(load_tasks, module)?)?;
    module.add_function(wrap_pyfunction!(load_traces, module)?)?;
    module.add_function(wrap_pyfunction!(prompt, module)?)?;
    module.add_function(wrap_pyfunction!(score, module)?)?;
    module.add_class::<PyMasker>()?;
    module.add_class::<PySandbox>()?;
    module.add_class::<PySession>()
}

#[pyfunction]
fn load_tasks(py: Python, source: &str) -> PyResult<String> {
    in_rust_as_json(py, || {
        let tasks = host::catalog()?.problems(source)?;
        Ok(tasks.iter().map(Problem::to_json).collect())
    })
}

/// Returns two lists: the traces, and a message for each record that was rejected.
#[pyfunction]
fn load_traces(py: Python, paths: Vec<PathBuf>) -> PyResult<String> {
    in_rust_as_json(py, || {
        let mut traces = Vec::new();
        let mut rejected = Vec::new();
        read_traces(&paths, &ReadOptions::default(), |entries| {
            for Entry { place, trace } in entries {
                match trace {
                    Ok(trace) => traces.push(to_record(&trace.conversation)),
                    Err(Rejection { reason, detail }) => {
                        rejected.push(format!("{place}: {reason}: {detail}"));
                    }
                }
            }
            Ok(())
        })?;
        Ok(Value::Array(vec![traces.into(), rejected.into()]))
    })
}

#[pyfunction]
fn prompt(py: Python, task: &str, harness: &str) -> PyResult<String> {
    in_rust(py, || {
        let task = parse_problem(task)?;

        let options = parse(harness)?;
        if let Some(key) = Harness::USER_KEYS.iter().find(|key| options.get(key).is_some()) {
            let message = format!("`prompt` does not apply `{key}`");
            return Err(bad_input(message, "it takes only the built-in options of `[harness]`"));
        }

        let harness: Harness = parse_section("harness", harness)?;
        Ok(harness.request(&task.puzzle))
    })
}

#[pyfunction]
fn score(py: Python, submission: &str, tasks: Vec<String>) -> PyResult<String> {
    in_rust_as_json(py, || {
        let tasks: Vec<PuzzleTask> =
            tasks.iter().map(|task| parse_task_with_answers(task)).collect::<Result<_>>()?;
        if tasks.is_empty() {
            return Err(bad_input("there are no tasks to score", "load some with `load_tasks`"));
        }

        let submission = Submission::from_json(parse(submission)?, "the submission")?;
        let mut report = json!(submission.score(&tasks));
        report["flaws"] = submission.flaws.into();
        Ok(report)
    })
}

#[pyclass(frozen, name = "Masker")]
struct PyMasker {
    format: ChatFormat,
}

#[pymethods]
impl PyMasker {
    #[new]
    fn new(py: Python, model: &str, family: Option<&str>) -> PyResult<Self> {
        in_rust(py, || {
            let family = family.map(str::parse::<ChatFamily>).transpose().map_err(|error| {
                let hint = "leave `chat_format` out, and the model's template decides";
                bad_input(error.to_string(), hint)
            })?;
            Ok(Self { format: hub::chat_format(model, family)? })
        })
    }

    fn template(&self) -> &str {
        self.format.template()
    }

    fn warnings(&self) -> Vec<String> {
        self.format.warnings().to_vec()
    }

    fn mask(&self, py: Python, trace: &str) -> PyResult<String> {
        in_rust_as_json(py, || {
            let record = parse(trace)?;
            let conversation =
                read_training_trace(&record).map_err(|Rejection { reason, detail }| {
                    bad_input(
                        format!("{reason}: {detail}"),
                        "pass one whole conversation, without fields that may be loss masks",
                    )
                })?;

            let mut report = reports::masked(&self.format.render(&conversation)?);
            let earlier_segments = earlier_tokens(&conversation, &self.format)?;
            if !earlier_segments.is_empty() {
                report[EARLIER_SEGMENTS] = earlier_segments.iter().map(reports::masked).collect();
            }
            Ok(report)
        })
    }
}

#[pyclass(frozen, name = "Sandbox")]
struct PySandbox {
    sandbox: Arc<Sandbox>,
}

#[pymethods]
impl PySandbox {
    #[new]
    fn new(py: Python, settings: &str, hidden: Vec<PathBuf>) -> PyResult<Self> {
        in_rust(py, || {
            let config =
                Config { sandbox: parse_section("sandbox", settings)?, ..Config::default() };
            config.check_numbers()?;

            let sandbox = host::sandbox(Some(&config), &hidden)?;
            Ok(Self { sandbox: Arc::new(sandbox) })
        })
    }

    fn session(&self, py: Python, task: Option<&str>, seed: u64) -> PyResult<PySession> {
        in_rust(py, || {
            let task = task.map(parse_problem).transpose()?;
            let variables = task.map(|task| puzzle_variables(&task.puzzle)).unwrap_or_default();
            let start = Start { variables, seed, ..Start::default() };

            let session = OwnedSession::new(self.sandbox.clone(), |sandbox| sandbox.session(start));
            Ok(PySession { session: Mutex::new(session) })
        })
    }

    /// `text` is a program if `is_program` is set, and otherwise a model's answer.
    fn grade(&self, py: Python, text: &str, task: &str, is_program: bool) -> PyResult<String> {
        in_rust_as_json(py, || {
            let task = parse_task_with_answers(task)?;
            let attempt = if is_program {
                Attempt::of_program(&self.sandbox, text, &task.puzzle)?
            } else {
                Attempt::of_answer(&self.sandbox, text, &task.puzzle)?
            };
            Ok(reports::graded(&attempt, &task))
        })
    }
}

self_cell!(
    /// A session together with the sandbox that it borrows. A Python object cannot hold a borrow.
    struct OwnedSession {
        owner: Arc<Sandbox>,
        #[covariant]
        dependent: Session,
    }
);

#[pyclass(frozen, name = "Session")]
struct PySession {
    session: Mutex<OwnedSession>,
}

#[pymethods]
impl PySession {
    fn run(&self, py: Python, code: &str) -> PyResult<String> {
        in_rust_as_json(py, || {
            let mut owned = self.session.lock();
            let outcome = owned.with_dependent_mut(|_, session| session.run(code))?;
            Ok(json!({
                "printed": outcome.printed,
                "error": outcome.result.err(),
                "variables_lost": outcome.variables_lost,
            }))
        })
    }
}

fn parse(text: &str) -> Result<Value> {
    parse_json(text.as_bytes()).map_err(|cause| bad_input(cause, "pass plain lists and dicts"))
}

/// Parses a task whose answers may be missing.
fn parse_problem(text: &str) -> Result<Problem> {
    Problem::from_json(&parse(text)?)
}

fn parse_task_with_answers(text: &str) -> Result<PuzzleTask> {
    let Problem { id, puzzle, answers } = parse_problem(text)?;
    let Some(answers) = answers else {
        return Err(bad_input(format!("task {id} has no test outputs"), "give each an `output`"));
    };
    Ok(PuzzleTask { id, puzzle, answers })
}

/// Parses a Python function's keyword arguments as the config section `name`.
fn parse_section<T: DeserializeOwned>(name: &str, keywords: &str) -> Result<T> {
    serde_path_to_error::deserialize(parse(keywords)?)
        .map_err(|error| bad_input(error.to_string(), format!("the keys are those of `[{name}]`")))
}

fn in_rust_as_json(py: Python, work: impl FnOnce() -> Result<Value> + Send) -> PyResult<String> {
    in_rust(py, || Ok(work()?.to_string()))
}
