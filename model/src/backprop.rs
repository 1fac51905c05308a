//! From a loss over log-probabilities to the gradient of an adapter, on either back end.

use tch::{Tensor, with_grad};

use crate::adapter::Adapter;
use crate::backbone::{Prefix, Row, Trained, Training};
use crate::decoder::Decoder;
use crate::memory_plan::{MemoryPlan, SavedTensors};

/// Adds gradients of an adapter to a flat fp32 buffer.
pub struct Backprop<'a> {
    decoder: &'a Decoder,
    trained: Trained<'a>,
    plan: MemoryPlan,
}

impl<'a> Backprop<'a> {
    /// `gradient` is laid out as the adapter's values.
    pub fn new(
        decoder: &'a Decoder,
        adapter: &'a Adapter,
        gradient: &'a Tensor,
        keep: SavedTensors,
    ) -> Self {
        let plan = MemoryPlan::uniform(keep, decoder.config());
        let prepared = decoder.backbone.prepare(adapter);
        Self { decoder, trained: Trained { adapter, prepared, gradient }, plan }
    }

    /// Sets what the forward passes from now on keep. It changes no gradient.
    pub fn set_plan(&mut self, plan: MemoryPlan) {
        self.plan = plan;
    }

    /// Takes the tokens that later rows will continue. The native back end runs them only once.
    pub fn prefix(&self, ids: &[u32]) -> Prefix {
        self.passes().prefix(ids, self.plan)
    }

    /// Adds the gradient of `loss`, which maps the log-probabilities of the rows' targets to one
    /// number. The rows must have at least one target between them.
    pub fn accumulate(
        &self,
        rows: &[Row],
        prefix: Option<&mut Prefix>,
        loss: impl FnOnce(&Tensor) -> Tensor,
    ) {
        // Before the layers are queued, as a copy to a GPU waits for them.
        let targets = self.decoder.target_ids(rows);
        let through_head = |states: &Tensor| {
            let (logprobs, mut grad) = self.decoder.head.logprobs_and_gradients(states, &targets);
            let logprobs = [logprobs.set_requires_grad(true)];
            let grad_logprobs =
                Tensor::run_backward(&[with_grad(|| loss(&logprobs[0]))], &logprobs, false, false);
            grad *= grad_logprobs[0].unsqueeze(1);
            grad
        };
        self.passes().accumulate(rows, prefix, self.plan, Box::new(through_head));
    }

    /// Adds the gradient that reaches the adapter through a prefix.
    pub fn finish(&self, prefix: Prefix) {
        self.passes().finish(prefix);
    }

    fn passes(&self) -> Box<dyn Training + '_> {
        self.decoder.backbone.passes(&self.trained)
    }
}
