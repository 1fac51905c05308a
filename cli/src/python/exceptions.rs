//! Translates errors between Rust and Python, so that bad input keeps its kind and its hint.

use anyhow::{Result, anyhow};
use arc_data::files::{bad_input, hint_of, is_bad_input, text_with_hint};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

/// Runs `call` with the GIL. Python's `BadInput` exception becomes a [`bad_input`] error.
pub(super) fn in_python<T>(call: impl FnOnce(Python) -> PyResult<T>) -> Result<T> {
    Python::attach(|py| {
        let error = match call(py) {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };

        let bad_input_class = py.import("arc_train.errors")?.getattr("BadInput")?;
        if !error.is_instance(py, &bad_input_class) {
            return Err(anyhow!("{error}"));
        }
        let (cause, hint): (String, String) = error.value(py).getattr("args")?.extract()?;
        Err(bad_input(cause, hint))
    })
}

/// Runs `work` without the GIL. A [`bad_input`] error becomes Python's `BadInput`, and any other
/// error a `RuntimeError`.
pub(super) fn in_rust<T: Send>(py: Python, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    let error = match py.detach(work) {
        Ok(value) => return Ok(value),
        Err(error) => error,
    };

    if !is_bad_input(&error) {
        return Err(PyRuntimeError::new_err(text_with_hint(&error)));
    }
    let cause = format!("{error:#}");
    let errors = py.import("arc_train.errors")?;
    let exception = errors.call_method1("BadInput", (cause, hint_of(&error)))?;
    Err(PyErr::from_value(exception))
}
