use std::panic::resume_unwind;
use std::sync::Arc;

use anyhow::Result;
use serde_json::{Value, json};
use tch::Tensor;

use crate::adapter::Adapter;

/// An `arc_train.backbone.Backbone` in the Python that runs this process.
pub trait PythonBackbone: Send + Sync {
    /// Calls a method with the tensors and then the keys of `arguments`. Tensors cross without a
    /// copy, in both directions.
    fn call(&self, method: &str, tensors: &[&Tensor], arguments: Value) -> Result<Answer>;
}

/// Makes one, and so imports transformers.
pub type NewBackbone = fn() -> Result<Arc<dyn PythonBackbone>>;

/// A method's tensors, and its other results.
pub type Answer = (Vec<Tensor>, Value);

impl dyn PythonBackbone {
    /// A failure panics, as in tch, so that one for want of memory is tried again.
    pub(crate) fn run(&self, method: &str, tensors: &[&Tensor], arguments: Value) -> Answer {
        self.call(method, tensors, arguments).unwrap_or_else(|error| {
            let cause = format!("{error:#}");
            let signs = [
                "RankError",
                "Connection closed by peer",
                "Connection reset by peer",
                "ncclRemoteError",
            ];
            if signs.iter().any(|sign| cause.contains(sign)) {
                // This skips the panic's hook, which would call it a fault of ours.
                resume_unwind(Box::new(format!(
                    "a rank that shares the weights has died: {cause}"
                )));
            }
            panic!("{cause}")
        })
    }

    pub(crate) fn tensor(&self, method: &str, tensors: &[&Tensor], arguments: Value) -> Tensor {
        self.run(method, tensors, arguments).0.pop().expect("the method gives a tensor")
    }

    /// Later passes use the adapter as it is now, or the base.
    pub(crate) fn set_adapter(&self, adapter: Option<&Adapter>) {
        match adapter {
            Some(adapter) => self.run("set_adapter", &[adapter.values()], description(adapter)),
            None => self.run("remove_adapter", &[], json!({})),
        };
    }
}

pub(crate) fn description(adapter: &Adapter) -> Value {
    let names = adapter.config.adapter_matrices().into_iter().map(|(name, _)| name);
    let (rank, alpha) = (adapter.settings.rank, adapter.settings.alpha);
    let targets = adapter.config.peft_targets();
    json!({"rank": rank, "alpha": alpha, "targets": targets, "names": Value::from_iter(names)})
}
