//! The parts of a job that are written in Python: the Triton kernels, CUDA graphs, the transformers
//! back end, the user's `sft.convert` function, and Weights & Biases.

use std::sync::Arc;

use anyhow::Result;
use arc_data::files::parse_json;
use arc_data::traces::{Converter, Rejection};
use arc_jobs::Plugins;
use arc_runfolder::Tracker;
use arc_settings::Config;
use pyo3::prelude::*;
use serde_json::{Map, Value};

use super::backbone;
use super::exceptions::in_python;
use super::graphs;

pub(super) const IN_PYTHON: Plugins = Plugins {
    load_triton,
    capture: graphs::capture,
    transformers: backbone::new,
    converter,
    wandb,
};

/// With `interpret`, the kernels run in Triton's interpreter, which needs no GPU.
pub(super) fn load_triton(interpret: bool) -> Result<()> {
    Python::attach(|py| {
        py.import("arc_train.kernels")?.call_method1("load", (interpret,))?;
        Ok(())
    })
}

/// Loads the user's `sft.convert` function. A record on which it raises is rejected as broken.
pub(crate) fn converter(name: &str) -> Result<Converter> {
    let function = in_python(|py| {
        let function = py.import("arc_train.converting")?.call_method1("load", (name,))?;
        Ok(function.unbind())
    })?;

    Ok(Arc::new(move |record| {
        let text = in_python(|py| function.call1(py, (record.to_string(),))?.extract::<String>(py))
            .map_err(|error| Rejection::broken(format!("{error:#}")))?;
        match parse_json(text.as_bytes()).map_err(Rejection::broken)? {
            Value::Null => Err(Rejection::new("not converted", "the function returned None")),
            converted => Ok(converted),
        }
    }))
}

fn wandb(config: &Config, stage: &str) -> Result<Tracker> {
    let log = WandbLog::start(config, stage)?;
    Ok(Box::new(move |section, step, metrics| log.add(section, step, metrics)))
}

/// An `arc_train.tracking.Log`. Dropping it finishes the W&B run.
struct WandbLog(Py<PyAny>);

impl WandbLog {
    fn start(config: &Config, stage: &str) -> Result<Self> {
        let config_json = serde_json::to_string(&config.to_file()?)?;
        in_python(|py| {
            let log = py.import("arc_train.tracking")?.call_method1("Log", (config_json, stage))?;
            Ok(Self(log.unbind()))
        })
    }

    fn add(&self, section: &str, step: u64, metrics: &Map<String, Value>) -> Result<()> {
        let metrics_json = serde_json::to_string(metrics)?;
        in_python(|py| self.0.call_method1(py, "add", (section, step, metrics_json)).map(drop))
    }
}

impl Drop for WandbLog {
    fn drop(&mut self) {
        let _ = in_python(|py| self.0.call_method0(py, "finish"));
    }
}
