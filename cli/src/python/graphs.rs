//! Captures CUDA graphs through torch's Python API, because tch has no binding for them.

use anyhow::Result;
use arc_model::Replay;
use pyo3::prelude::*;

/// Records the GPU work that `work` launches, and returns a function that replays it.
pub(super) fn capture(work: &mut dyn FnMut()) -> Result<Replay> {
    let replay = Python::attach(|py| -> PyResult<_> {
        let context = py.import("arc_train.graphs")?.call_method0("capture")?;
        let replay = context.call_method0("__enter__")?;
        work();

        // An operator that fails in Python leaves its exception set, which would fail `__exit__`.
        let operator_error = PyErr::take(py);
        let exited = context.call_method1("__exit__", (py.None(), py.None(), py.None()));
        if let Some(error) = operator_error {
            return Err(error);
        }
        exited?;
        Ok(replay.unbind())
    })?;

    let graph = CapturedGraph { replay: Some(replay) };
    Ok(Box::new(move || graph.replay()))
}

struct CapturedGraph {
    /// The Python function that replays the graph. It is `None` only during the drop.
    replay: Option<Py<PyAny>>,
}

impl CapturedGraph {
    fn replay(&self) -> Result<()> {
        if let Some(replay) = &self.replay {
            Python::attach(|py| replay.call0(py).map(drop))?;
        }
        Ok(())
    }
}

/// Takes the GIL to free the graph's GPU memory at once. Without the GIL, pyo3 would put that off
/// until Python is next called.
impl Drop for CapturedGraph {
    fn drop(&mut self) {
        Python::attach(|_| drop(self.replay.take()));
    }
}
