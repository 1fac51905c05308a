//! Calls the Python half of the transformers back end. Tensors cross through the mailbox, and all
//! other arguments and results cross as JSON.

use std::sync::Arc;

use anyhow::Result;
use arc_model::{Answer, PythonBackbone};
use arc_ops::mailbox;
use pyo3::prelude::*;
use serde_json::Value;
use tch::Tensor;

use super::exceptions::in_python;

struct BackboneHandle {
    /// An `arc_train.backbone.Backbone`.
    backbone: Py<PyAny>,
    /// The Python function that calls a method of `backbone` with the tensors in the mailbox.
    mailbox_call: Py<PyAny>,
}

pub(super) fn new() -> Result<Arc<dyn PythonBackbone>> {
    let handle = in_python(|py| {
        let package = py.import("arc_train.backbone")?;
        let mailbox_call = package.getattr("mailbox")?.getattr("call")?.unbind();
        let backbone = package.call_method0("Backbone")?.unbind();
        Ok(BackboneHandle { backbone, mailbox_call })
    })?;
    Ok(Arc::new(handle))
}

impl PythonBackbone for BackboneHandle {
    fn call(&self, method: &str, tensors: &[&Tensor], arguments: Value) -> Result<Answer> {
        for tensor in tensors {
            mailbox::put(tensor);
        }

        let (tensor_count, other_results): (usize, String) = in_python(|py| {
            let call_arguments = (&self.backbone, method, arguments.to_string());
            self.mailbox_call.call1(py, call_arguments)?.extract(py)
        })?;

        let returned_tensors = (0..tensor_count).map(|_| mailbox::take()).collect();
        Ok((returned_tensors, serde_json::from_str(&other_results)?))
    }
}
