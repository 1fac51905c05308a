//! Communication between ranks, over torch.distributed. Its C++ headers are not in torch's wheel, so
//! the calls go through Python, which releases the GIL while it waits.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use arc_data::files::failure_from_text;
use arc_trainer::ranks::{Collective, RankFailure};
use pyo3::call::PyCallArgs;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

const RANK_LOST: &str = "a rank has died or cannot be reached";

pub(super) struct ProcessGroup {
    /// An `arc_train.process_group.ProcessGroup`.
    group: Py<PyAny>,
    rank: usize,
    size: usize,
    /// The address and the length of the fp32 buffer that `reduce` and `broadcast` work on.
    bucket: (usize, usize),
}

impl ProcessGroup {
    /// Waits for the other ranks that torchrun has started, and connects to them.
    pub(super) fn join(gpu: Option<usize>, patience_seconds: f64) -> Result<Self> {
        let join = |py: Python| -> PyResult<Self> {
            let group = py
                .import("arc_train.process_group")?
                .call_method1("ProcessGroup", (gpu, patience_seconds))?;
            let (rank, size, bucket) = group.call_method0("describe")?.extract()?;
            Ok(Self { group: group.unbind(), rank, size, bucket })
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
        let result = self.group.bind(py).call_method1(method, arguments);
        result.map_err(|exception| error_of(py, &exception))
    }
}

/// A `RankError` carries another rank's failure. Any other exception comes from torch.distributed.
fn error_of(py: Python, exception: &PyErr) -> anyhow::Error {
    let text = exception.value(py).to_string();
    if exception.get_type(py).name().is_ok_and(|name| name == "RankError") {
        return failure_from_text(&text).unwrap_or_else(|| RankFailure(text).into());
    }

    // Gloo's messages have the form "[source file] Cause. Advice", and only the cause is useful.
    let message = text.split_once("] ").map_or(&text[..], |(_, message)| message);
    let cause = message.split(". ").next().unwrap_or(message);
    anyhow!("{}", cause.trim())
}

// SAFETY: the bucket is a tensor on the model's device. Only the Python object holds the tensor, and
// `self` keeps that object alive.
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
            let message = self.call(py, "receive", (rank,))?;
            let bytes = message.extract::<&[u8]>().map_err(PyErr::from)?;
            Ok(bytes.to_vec())
        })
    }

    fn bucket(&self) -> (usize, usize) {
        self.bucket
    }

    fn reduce(&self, count: usize) -> Result<()> {
        Python::attach(|py| self.call(py, "reduce", (count,)).map(drop)).context(RANK_LOST)
    }

    fn broadcast(&self, count: usize) -> Result<()> {
        Python::attach(|py| self.call(py, "broadcast", (count,)).map(drop)).context(RANK_LOST)
    }

    fn report_failure(&self, cause: &str) {
        let _ = Python::attach(|py| self.call(py, "report_failure", (cause,)).map(drop));
    }

    fn check_heard_within(&self, time: Duration) -> Result<()> {
        Python::attach(|py| self.call(py, "check_heard_within", (time.as_secs_f64(),)).map(drop))
    }
}
