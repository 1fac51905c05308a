//! From a loss over log-probabilities to the gradient of an adapter, on either back end.

use arc_ops::Softmax;
use tch::{Tensor, with_grad};

use crate::adapter::Adapter;
use crate::backbone::{Prefix, Row, Trained, Training};
use crate::decoder::Decoder;
use crate::head::Scored;
use crate::memory_plan::{MemoryPlan, SavedTensors};

/// What a loss does with the entropy of the whole distribution at each target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EntropyUse {
    None,
    Measured,
    /// The loss depends on it. The logits are then computed twice.
    Trained,
}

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
    /// `loss` also gets the entropy at each target, if that is asked for.
    pub fn accumulate(
        &self,
        rows: &[Row],
        prefix: Option<&mut Prefix>,
        entropy: EntropyUse,
        loss: impl FnOnce(&Tensor, Option<&Tensor>) -> Tensor,
    ) {
        let (targets, head) = (self.decoder.target_ids(rows), &self.decoder.head);
        let through_head = |states: &Tensor| {
            let (gradient, entropy) = (entropy != EntropyUse::Trained, entropy != EntropyUse::None);
            let Scored { logprobs, entropies, gradients } =
                head.score(states, &targets, Softmax { entropy, gradient, ..Softmax::default() });
            let trained = [&logprobs].into_iter().chain(entropies.iter().filter(|_| !gradient));
            let trained: Vec<_> = trained.map(|each| each.set_requires_grad(true)).collect();
            let total = with_grad(|| loss(&logprobs, entropies.as_ref()));
            let weights = Tensor::stack(&Tensor::run_backward(&[total], &trained, false, false), 1);
            if let Some(mut grad) = gradients {
                grad *= weights;
                return grad;
            }
            let softmax = Softmax { gradient: true, weights: Some(&weights), ..Softmax::default() };
            head.score(states, &targets, softmax).gradients.expect("they were asked for")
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
