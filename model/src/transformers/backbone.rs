//! A transformers model as a [`Backbone`].
//!
//! Each sample is a row of its own, padded on the right. No token of a causal model sees what
//! follows it, so the padding needs no attention mask. And as samples are not packed, no recurrent
//! layer carries one sample's state into the next. A shared prefix is repeated in every row.

use std::sync::Arc;

use serde_json::json;
use tch::Tensor;

use super::python::PythonBackbone;
use crate::adapter::Adapter;
use crate::backbone::{
    Backbone, Context, LossGradient, OWN_PREFIX, Prefix, PreparedAdapter, Row, TrainedAdapter,
    Training,
};
use crate::head::Head;
use crate::memory_plan::MemoryPlan;
use crate::runtime::Runtime;
use crate::sampler::batched::BatchedGenerator;
use crate::sampler::generator::Generator;

pub(super) struct TransformersModel {
    pub(super) python: Arc<dyn PythonBackbone>,
    pub(super) runtime: Runtime,
    pub(super) is_sharded: bool,
}

struct TransformersTraining<'a> {
    model: &'a TransformersModel,
    /// The flat fp32 buffer for the adapter's gradient.
    gradient: &'a Tensor,
}

impl TransformersModel {
    /// Tells the other ranks whether this rank has another pass to make, and returns whether any
    /// rank has. With sharded weights, every rank must call this before every pass.
    fn vote_on_next_pass(&self, has_pass: bool) -> bool {
        if !self.is_sharded {
            return has_pass;
        }
        let (_, any_has_pass) = self.python.run("any_has_pass", &[], json!({"own": has_pass}));
        any_has_pass == true
    }

    /// The final states that predict the rows' targets, `[N, hidden]`. With a `plan`, Python keeps
    /// the activations, and a backward pass must follow.
    fn forward(&self, prefix: &[u32], rows: &[Row], plan: Option<MemoryPlan>) -> Tensor {
        let longest_row = rows.iter().map(|row| row.ids.len()).max().unwrap_or(0);
        let width = prefix.len() + longest_row;

        let mut ids = Vec::new();
        let mut indices = Vec::new();
        for row in rows {
            let row_start = ids.len();
            indices.extend(row.predicting_indices(row_start + prefix.len()));
            ids.extend_from_slice(prefix);
            ids.extend_from_slice(row.ids);
            ids.resize(row_start + width, 0);
        }
        let ids = self.runtime.indices(ids).view([-1, width as i64]); // [rows, width]
        let indices = self.runtime.indices(indices); // [N]

        let arguments = json!({
            "with_backward": plan.is_some(),
            "checkpointed": plan.map_or(0, |plan| plan.without_products),
            "offloaded": plan.map_or(0, |plan| plan.on_host),
        });
        self.python.run_for_tensor("forward", &[&ids, &indices], arguments)
    }
}

impl Backbone for TransformersModel {
    fn context(&self, _: Option<&Adapter>, ids: &[u32]) -> Context {
        Context { ids: ids.into(), keys_values: Vec::new() }
    }

    fn states(&self, adapter: Option<&Adapter>, context: &Context, rows: &[Row]) -> Tensor {
        self.python.set_adapter(adapter);
        self.vote_on_next_pass(true);
        self.forward(&context.ids, rows, None)
    }

    /// Python holds the prepared adapter, so the result is empty.
    fn prepare(&self, adapter: &Adapter) -> PreparedAdapter {
        self.python.set_adapter(Some(adapter));
        Box::new(())
    }

    fn training<'a>(&'a self, trained: &'a TrainedAdapter) -> Box<dyn Training + 'a> {
        Box::new(TransformersTraining { model: self, gradient: trained.gradient })
    }

    fn generator(&self, head: &Head) -> Box<dyn Generator> {
        Box::new(BatchedGenerator::new(Arc::clone(&self.python), head.shallow_clone()))
    }

    fn wait_for_other_ranks(&self, with_backward: bool) {
        while self.vote_on_next_pass(false) {
            let dummy_rows = [Row { ids: &[0, 0], targets: vec![1] }];
            let states = self.forward(&[], &dummy_rows, with_backward.then(MemoryPlan::default));
            if with_backward {
                self.python.run("backward", &[&states.zeros_like()], json!({}));
            }
        }
    }

    fn abandon_pass(&self) {
        self.python.run("abandon_pass", &[], json!({}));
    }
}

impl Training for TransformersTraining<'_> {
    fn prefix(&self, ids: &[u32], _: MemoryPlan) -> Prefix {
        Prefix(Box::new(ids.to_vec()))
    }

    fn accumulate(
        &self,
        rows: &[Row],
        prefix: Option<&mut Prefix>,
        plan: MemoryPlan,
        loss_gradient: LossGradient,
    ) {
        let prefix_ids: &[u32] = match prefix {
            Some(prefix) => prefix.0.downcast_ref::<Vec<u32>>().expect(OWN_PREFIX),
            None => &[],
        };

        self.model.vote_on_next_pass(true);
        let grad_states = loss_gradient(&self.model.forward(prefix_ids, rows, Some(plan)));
        self.model.python.run("backward", &[&grad_states, self.gradient], json!({}));
    }

    /// Each row has already run the prefix, forward and backward.
    fn finish(&self, _: Prefix) {}
}
