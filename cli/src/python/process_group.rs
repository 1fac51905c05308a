//! torch.distributed as the ranks' collective. Its C++ headers are not in the wheel, so the way
//! leads through Python, which releases the GIL while it waits.

use arc_data::files::failure_from_text;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use arc_trainer::ranks::{Collective, RankFailure};
use pyo3::call::PyCallArgs;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

pub(crate) struct ProcessGroup {
    python: Py<PyAny>,
    rank: usize,
    size: usize,
    bucket: (usize, usize),
}

impl ProcessGroup {
    /// Meets the other ranks that torchrun has started.
    pub(crate) fn join(gpu: Option<usize>, patience_seconds: f64) -> Result<Self> {
        let join = |py: Python| -> PyResult<Self> {
            let group = py
                .import("arc_train.process_group")?
                .call_method1("ProcessGroup", (gpu, patience_seconds))?;
            let (rank, size, bucket) = group.call_method0("describe")?.extract()?;
            Ok(Self { python: group.unbind(), rank, size, bucket })
        };
        let with_hint =
            |error: PyErr| failure_from_text(&error.to_string()).unwrap_or_else(|| error.into());
        Python::attach(join).map_err(with_hint).context("cannot join the other ranks")
    }

    fn call<'py>(
        &self,
        py: Python<'py>,
        method: &str,
        arguments: impl PyCallArgs<'py>,
    ) -> Result<Bound<'py, PyAny>> {
        self.python.bind(py).call_method1(method, arguments).map_err(|error| {
            let text = error.value(py).to_string();
            if error.get_type(py).name().is_ok_and(|name| name == "RankError") {
                return failure_from_text(&text).unwrap_or_else(|| RankFailure(text).into());
            }
            // Gloo puts its source file before the cause, and advice after it.
            let cause = text.split_once("] ").map_or(&text[..], |(_, cause)| cause);
            anyhow!("{}", cause.split(". ").next().unwrap_or(cause).trim())
        })
    }
}

// SAFETY: the bucket is a tensor on the model's device that only the Python object holds, and
// `self` keeps that alive.
unsafe impl Collective for ProcessGroup {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn send(&self, rank: usize, message: &[u8]) -> Result<()> {
        Python::attach(|py| self.call(py, "send", (rank, PyBytes::new(py, message))).map(drop))
    }

    fn receive(&self, rank: usize) -> Result<Vec<u8>> {
        Python::attach(|py| {
            Ok(self.call(py, "receive", (rank,))?.extract::<&[u8]>().map_err(PyErr::from)?.to_vec())
        })
    }

    fn bucket(&self) -> (usize, usize) {
        self.bucket
    }

    fn reduce(&self, count: usize) -> Result<()> {
        Python::attach(|py| self.call(py, "reduce", (count,)).map(drop)).context(BROKEN)
    }

    fn broadcast(&self, count: usize) -> Result<()> {
        Python::attach(|py| self.call(py, "broadcast", (count,)).map(drop)).context(BROKEN)
    }

    fn report_failure(&self, cause: &str) {
        let _ = Python::attach(|py| self.call(py, "report_failure", (cause,)).map(drop));
    }

    fn check_heard_within(&self, time: Duration) -> Result<()> {
        Python::attach(|py| self.call(py, "check_heard_within", (time.as_secs_f64(),)).map(drop))
    }
}

const BROKEN: &str = "a rank has died or cannot be reached";
