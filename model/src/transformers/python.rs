//! Calls into the Python half of the transformers backend. This crate does not link Python, so the
//! program that embeds the crate implements [`PythonBackbone`].

use std::panic::resume_unwind;
use std::sync::Arc;

use anyhow::Result;
use serde_json::{Value, json};
use tch::Tensor;

use crate::adapter::Adapter;

/// A Python error that contains any of these means that another rank has died.
const SIGNS_OF_DEAD_RANK: [&str; 4] =
    ["RankError", "Connection closed by peer", "Connection reset by peer", "ncclRemoteError"];

/// An `arc_train.backbone.Backbone` object in the Python interpreter that runs this process.
pub trait PythonBackbone: Send + Sync {
    /// Calls a method with `tensors` as its positional arguments, and the JSON object `arguments`
    /// as its keyword arguments. Tensors cross without a copy, in both directions.
    fn call(&self, method: &str, tensors: &[&Tensor], arguments: Value) -> Result<Answer>;
}

/// Makes a [`PythonBackbone`]. Calling it imports transformers.
pub type NewBackbone = fn() -> Result<Arc<dyn PythonBackbone>>;

/// What a Python method returns: its tensors, and its other results as JSON.
pub type Answer = (Vec<Tensor>, Value);

impl dyn PythonBackbone {
    /// As [`PythonBackbone::call`], but a failure panics, as in tch. A pass that runs out of memory
    /// in Python is then retried like a native pass.
    pub(crate) fn run(&self, method: &str, tensors: &[&Tensor], arguments: Value) -> Answer {
        let cause = match self.call(method, tensors, arguments) {
            Ok(answer) => return answer,
            Err(error) => format!("{error:#}"),
        };

        if SIGNS_OF_DEAD_RANK.iter().any(|sign| cause.contains(sign)) {
            // `resume_unwind` skips the panic hook, which would report a bug in arc-train.
            resume_unwind(Box::new(format!("a rank that shares the weights has died: {cause}")));
        }
        panic!("{cause}")
    }

    /// `run` for a method that returns one tensor.
    pub(crate) fn run_for_tensor(
        &self,
        method: &str,
        tensors: &[&Tensor],
        arguments: Value,
    ) -> Tensor {
        let (mut results, _) = self.run(method, tensors, arguments);
        results.pop().expect("the method returns a tensor")
    }

    /// Has later passes use the adapter's current values, or the base model for `None`.
    pub(crate) fn set_adapter(&self, adapter: Option<&Adapter>) {
        match adapter {
            Some(adapter) => {
                self.run("set_adapter", &[adapter.values()], adapter_arguments(adapter))
            }
            None => self.run("remove_adapter", &[], json!({})),
        };
    }
}

/// The keyword arguments that describe an adapter's flat buffer to Python's `set_adapter`.
pub(crate) fn adapter_arguments(adapter: &Adapter) -> Value {
    let matrices = adapter.config.rank_one_matrices();
    let names: Vec<String> = matrices.into_iter().map(|(name, _)| name).collect();
    json!({
        "rank": adapter.settings.rank,
        "alpha": adapter.settings.alpha,
        "targets": adapter.config.peft_targets(),
        "names": names,
    })
}
