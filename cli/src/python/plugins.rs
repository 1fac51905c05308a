//! The user's own functions and Weights & Biases, which live in Python.

use arc_runfolder::Tracker;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use arc_data::files::bad_input;
use arc_data::traces::{Converter, Rejection};
use arc_jobs::Plugins;
use arc_settings::Config;
use pyo3::prelude::*;
use serde_json::{Map, Value};

use crate::python::{backbone, graphs, host};

pub(crate) const IN_PYTHON: Plugins = Plugins {
    load_triton: host::load_triton,
    capture: graphs::capture,
    transformers: backbone::new,
    converter,
    wandb,
};

/// The function of `sft.convert`. A record on which it fails is broken.
pub(crate) fn converter(name: &str) -> Result<Converter> {
    let function = python(|py| {
        Ok(py.import("arc_train.converting")?.call_method1("load", (name,))?.unbind())
    })?;
    Ok(Arc::new(move |record| {
        let text = python(|py| function.call1(py, (record.to_string(),))?.extract::<String>(py));
        let text = text.map_err(|error| Rejection::broken(format!("{error:#}")))?;
        match arc_data::files::parse_json(text.as_bytes()).map_err(Rejection::broken)? {
            Value::Null => Err(Rejection::new("not converted", "the function returned None")),
            converted => Ok(converted),
        }
    }))
}

/// An `arc_train.tracking.Log`.
struct Log(Py<PyAny>);

impl Log {
    fn add(&self, section: &str, step: u64, figures: &Map<String, Value>) -> Result<()> {
        let figures = serde_json::to_string(figures)?;
        python(|py| self.0.call_method1(py, "add", (section, step, figures)).map(drop))
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        let _ = python(|py| self.0.call_method0(py, "finish"));
    }
}

fn wandb(config: &Config, stage: &str) -> Result<Tracker> {
    let arguments = (serde_json::to_string(&config.to_file()?)?, stage);
    let log = Log(python(|py| {
        Ok(py.import("arc_train.tracking")?.call_method1("Log", arguments)?.unbind())
    })?);
    Ok(Box::new(move |section, step, figures| log.add(section, step, figures)))
}

/// Runs Python, whose `BadInput` becomes ours.
pub(crate) fn python<T>(call: impl FnOnce(Python) -> PyResult<T>) -> Result<T> {
    Python::attach(|py| {
        call(py).or_else(|error| {
            let bad = py.import("arc_train.errors")?.getattr("BadInput")?;
            if !error.is_instance(py, &bad) {
                return Err(anyhow!("{error}"));
            }
            let (cause, hint): (String, String) = error.value(py).getattr("args")?.extract()?;
            Err(bad_input(cause, hint))
        })
    })
}
