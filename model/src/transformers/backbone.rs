//! Each sample is a row of its own, padded at its end. No token of a causal model sees what follows
//! it, so this needs no mask, and no recurrent layer carries one sample's state into the next.

use std::sync::Arc;

use serde_json::json;
use tch::Tensor;

use super::python::PythonBackbone;
use crate::adapter::Adapter;
use crate::backbone::{
    Backbone, Context, OWN_PREFIX, Prefix, Prepared, Row, ThroughHead, Trained, Training,
};
use crate::head::Head;
use crate::memory_plan::MemoryPlan;
use crate::runtime::Runtime;
use crate::sampler::batched::Batched;
use crate::sampler::generator::Generator;

pub(super) struct Transformers {
    pub(super) python: Arc<dyn PythonBackbone>,
    pub(super) runtime: Runtime,
    pub(super) is_sharded: bool,
}

struct TransformersTraining<'a> {
    model: &'a Transformers,
    gradient: &'a Tensor,
}

impl Transformers {
    /// Whether any rank has another pass to make. Ranks that share the weights ask before each.
    fn any_has_pass(&self, own: bool) -> bool {
        match self.is_sharded {
            true => self.python.run("any_has_pass", &[], json!({"own": own})).1 == true,
            false => own,
        }
    }

    /// With a plan, a backward pass must follow.
    fn forward(&self, prefix: &[u32], rows: &[Row], plan: Option<MemoryPlan>) -> Tensor {
        let width = prefix.len() + rows.iter().map(|row| row.ids.len()).max().unwrap_or(0);
        let (mut ids, mut places) = (Vec::new(), Vec::new());
        for (index, row) in rows.iter().enumerate() {
            places.extend(row.places(index * width + prefix.len()));
            ids.extend(prefix.iter().chain(row.ids));
            ids.resize((index + 1) * width, 0);
        }
        let ids = self.runtime.indices(ids).view([-1, width as i64]);
        let arguments = json!({
            "with_backward": plan.is_some(),
            "checkpointed": plan.map_or(0, |plan| plan.without_products),
            "offloaded": plan.map_or(0, |plan| plan.on_host),
        });
        self.python.tensor("forward", &[&ids, &self.runtime.indices(places)], arguments)
    }
}

impl Backbone for Transformers {
    fn context(&self, _: Option<&Adapter>, ids: &[u32]) -> Context {
        Context { ids: ids.into(), shared: Vec::new() }
    }

    fn states(&self, adapter: Option<&Adapter>, context: &Context, rows: &[Row]) -> Tensor {
        self.python.set_adapter(adapter);
        self.any_has_pass(true);
        self.forward(&context.ids, rows, None)
    }

    fn prepare(&self, adapter: &Adapter) -> Prepared {
        self.python.set_adapter(Some(adapter));
        Box::new(())
    }

    fn passes<'a>(&'a self, trained: &'a Trained) -> Box<dyn Training + 'a> {
        Box::new(TransformersTraining { model: self, gradient: trained.gradient })
    }

    fn generator(&self, head: &Head) -> Box<dyn Generator> {
        Box::new(Batched::new(Arc::clone(&self.python), head.shallow_clone()))
    }

    fn wait_for_others(&self, with_backward: bool) {
        while self.any_has_pass(false) {
            let rows = [Row { ids: &[0, 0], targets: vec![1] }];
            let states = self.forward(&[], &rows, with_backward.then(MemoryPlan::default));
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
        head: ThroughHead,
    ) {
        let prefix = prefix.map(|it| it.0.downcast_ref::<Vec<u32>>().expect(OWN_PREFIX));
        self.model.any_has_pass(true);
        let grad = head(&self.model.forward(prefix.map_or(&[], Vec::as_slice), rows, Some(plan)));
        self.model.python.run("backward", &[&grad, self.gradient], json!({}));
    }

    fn finish(&self, _: Prefix) {}
}
