//! What `arc_train.api` calls. Data crosses as JSON text, and that module gives it types.

use arc_data::files::is_bad_input;
use arc_data::files::{hint_of, text_with_hint};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use arc_data::files::{bad_input, parse_json};
use arc_data::puzzles::{Problem, Task};
use arc_data::traces::{
    EARLIER_SEGMENTS, Entry, ReadOptions, Rejection, read_trace, read_traces, to_record,
};
use arc_envs::puzzles::Harness;
use arc_jobs::curation::earlier_tokens;
use arc_masking::{ChatFamily, ChatFormat};
use arc_rewards::{Attempt, Submission, puzzle_variables};
use arc_sandbox::Start;
use arc_settings::Config;
use parking_lot::Mutex;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use self_cell::self_cell;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::python::{host, reports};

pub(crate) fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(load_tasks, module)?)?;
    module.add_function(wrap_pyfunction!(load_traces, module)?)?;
    module.add_function(wrap_pyfunction!(prompt, module)?)?;
    module.add_function(wrap_pyfunction!(score, module)?)?;
    module.add_class::<Masker>()?;
    module.add_class::<Sandbox>()?;
    module.add_class::<Session>()
}

#[pyfunction]
fn load_tasks(py: Python, source: &str) -> PyResult<String> {
    as_json(py, || Ok(host::catalog()?.problems(source)?.iter().map(Problem::to_json).collect()))
}

#[pyfunction]
fn load_traces(py: Python, paths: Vec<PathBuf>) -> PyResult<String> {
    as_json(py, || {
        let (mut traces, mut rejected) = (Vec::new(), Vec::new());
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
        let task = Problem::from_json(&parse(task)?)?;
        let options = parse(harness)?;
        if let Some(key) = Harness::USER_KEYS.iter().find(|key| options.get(key).is_some()) {
            let message = format!("`prompt` does not apply `{key}`");
            return Err(bad_input(message, "it takes only the built-in options of `[harness]`"));
        }
        Ok(section::<Harness>("harness", harness)?.request(&task.puzzle))
    })
}

#[pyfunction]
fn score(py: Python, submission: &str, tasks: Vec<String>) -> PyResult<String> {
    as_json(py, || {
        let tasks = tasks.iter().map(|task| answered(task)).collect::<Result<Vec<_>>>()?;
        if tasks.is_empty() {
            return Err(bad_input("there are no tasks to score", "load some with `load_tasks`"));
        }
        let submission = Submission::from_json(parse(submission)?, "the submission")?;
        let mut scored = json!(submission.score(&tasks));
        scored["flaws"] = submission.flaws.into();
        Ok(scored)
    })
}

#[pyclass(frozen)]
struct Masker(ChatFormat);

#[pymethods]
impl Masker {
    #[new]
    fn new(py: Python, model: &str, family: Option<&str>) -> PyResult<Self> {
        in_rust(py, || {
            let family = family.map(str::parse::<ChatFamily>).transpose();
            let hint = "leave `chat_format` out, and the model's template decides";
            let family = family.map_err(|error| bad_input(error.to_string(), hint))?;
            host::chat_format(model, family).map(Self)
        })
    }

    fn template(&self) -> &str {
        self.0.template()
    }

    fn warnings(&self) -> Vec<String> {
        self.0.warnings().to_vec()
    }

    fn mask(&self, py: Python, trace: &str) -> PyResult<String> {
        as_json(py, || {
            let conversation =
                read_trace(&parse(trace)?).map_err(|Rejection { reason, detail }| {
                    bad_input(format!("{reason}: {detail}"), "a trace holds a whole conversation")
                })?;
            let mut masked = reports::masked(&self.0.render(&conversation)?);
            let earlier = earlier_tokens(&conversation, &self.0)?;
            if !earlier.is_empty() {
                masked[EARLIER_SEGMENTS] = earlier.iter().map(reports::masked).collect();
            }
            Ok(masked)
        })
    }
}

#[pyclass(frozen)]
struct Sandbox(Arc<arc_sandbox::Sandbox>);

#[pymethods]
impl Sandbox {
    #[new]
    fn new(py: Python, settings: &str, hidden: Vec<PathBuf>) -> PyResult<Self> {
        in_rust(py, || {
            let config = Config { sandbox: section("sandbox", settings)?, ..Config::default() };
            config.check_numbers()?;
            Ok(Self(Arc::new(host::sandbox(Some(&config), &hidden)?)))
        })
    }

    fn session(&self, py: Python, task: Option<&str>, seed: u64) -> PyResult<Session> {
        in_rust(py, || {
            let task = task.map(|task| Problem::from_json(&parse(task)?)).transpose()?;
            let variables = task.map(|task| puzzle_variables(&task.puzzle)).unwrap_or_default();
            let start = Start { variables, seed, ..Start::default() };
            Ok(Session(Mutex::new(Owned::new(self.0.clone(), |sandbox| sandbox.session(start)))))
        })
    }

    fn grade(&self, py: Python, text: &str, task: &str, is_program: bool) -> PyResult<String> {
        as_json(py, || {
            let task = answered(task)?;
            let run = if is_program { Attempt::of_program } else { Attempt::of_answer };
            Ok(reports::graded(&run(&self.0, text, &task.puzzle)?, &task))
        })
    }
}

type Borrowed<'a> = arc_sandbox::Session<'a>;

self_cell!(
    /// A session that keeps its sandbox alive.
    struct Owned {
        owner: Arc<arc_sandbox::Sandbox>,
        #[covariant]
        dependent: Borrowed,
    }
);

#[pyclass(frozen)]
struct Session(Mutex<Owned>);

#[pymethods]
impl Session {
    fn run(&self, py: Python, code: &str) -> PyResult<String> {
        as_json(py, || {
            let mut owned = self.0.lock();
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

fn answered(task: &str) -> Result<Task> {
    let Problem { id, puzzle, answers } = Problem::from_json(&parse(task)?)?;
    let missing = || bad_input(format!("task {id} has no test outputs"), "give each an `output`");
    Ok(Task { answers: answers.ok_or_else(missing)?, id, puzzle })
}

/// Keyword arguments, as that section of a config.
fn section<T: DeserializeOwned>(name: &str, keys: &str) -> Result<T> {
    serde_path_to_error::deserialize(parse(keys)?)
        .map_err(|error| bad_input(error.to_string(), format!("the keys are those of `[{name}]`")))
}

fn as_json(py: Python, work: impl FnOnce() -> Result<Value> + Send) -> PyResult<String> {
    in_rust(py, || Ok(work()?.to_string()))
}

/// Works without the GIL. Our `BadInput` becomes Python's.
fn in_rust<T: Send>(py: Python, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    py.detach(work).or_else(|error| {
        if !is_bad_input(&error) {
            return Err(PyRuntimeError::new_err(text_with_hint(&error)));
        }
        let text = format!("{error:#}");
        Err(PyErr::from_value(
            py.import("arc_train.errors")?.call_method1("BadInput", (text, hint_of(&error)))?,
        ))
    })
}
