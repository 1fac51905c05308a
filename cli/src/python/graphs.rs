//! CUDA graphs, which only torch's Python side can capture.

use anyhow::Result;
use arc_model::Replay;
use pyo3::prelude::*;

pub(crate) fn capture(work: &mut dyn FnMut()) -> Result<Replay> {
    let replay = Python::attach(|py| {
        let context = py.import("arc_train.graphs")?.call_method0("capture")?;
        let replay = context.call_method0("__enter__")?;
        work();
        // An operator that fails in Python leaves its exception set, which would fail the next call.
        let failure = PyErr::take(py);
        let ended = context.call_method1("__exit__", (py.None(), py.None(), py.None()));
        failure.map_or(ended, Err).map(|_| replay.unbind())
    })?;
    let replay = Released(Some(replay));
    Ok(Box::new(move || replay.call()))
}

/// pyo3 would put off freeing the graph, and so its memory, until Python is next called.
struct Released(Option<Py<PyAny>>);

impl Released {
    fn call(&self) -> Result<()> {
        Ok(Python::attach(|py| self.0.iter().try_for_each(|replay| replay.call0(py).map(drop)))?)
    }
}

impl Drop for Released {
    fn drop(&mut self) {
        Python::attach(|_| drop(self.0.take()));
    }
}
