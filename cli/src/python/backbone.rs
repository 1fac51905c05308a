//! The transformers back end's Python half.

use std::sync::Arc;

use anyhow::Result;
use arc_model::{Answer, PythonBackbone};
use arc_ops::mailbox;
use pyo3::prelude::*;
use serde_json::Value;
use tch::Tensor;

use crate::python::plugins::python;

struct Backbone {
    object: Py<PyAny>,
    call: Py<PyAny>,
}

pub(crate) fn new() -> Result<Arc<dyn PythonBackbone>> {
    let backbone = python(|py| {
        let package = py.import("arc_train.backbone")?;
        let call = package.getattr("mailbox")?.getattr("call")?.unbind();
        Ok(Backbone { object: package.call_method0("Backbone")?.unbind(), call })
    })?;
    Ok(Arc::new(backbone))
}

impl PythonBackbone for Backbone {
    fn call(&self, method: &str, tensors: &[&Tensor], arguments: Value) -> Result<Answer> {
        tensors.iter().copied().for_each(mailbox::put);
        let (count, rest): (usize, String) = python(|py| {
            self.call.call1(py, (&self.object, method, arguments.to_string()))?.extract(py)
        })?;
        Ok(((0..count).map(|_| mailbox::take()).collect(), serde_json::from_str(&rest)?))
    }
}
