//! From a loss over log-probabilities to the gradient of an adapter, on either backend.
//!
//! Autograd differentiates only the loss itself. The output layer's gradient comes from `head.rs`,
//! and the backbone takes it from there.

use arc_ops::Softmax;
use tch::{Tensor, with_grad};

use crate::adapter::Adapter;
use crate::backbone::{Prefix, Row, TrainedAdapter, Training};
use crate::decoder::Decoder;
use crate::head::{Head, Scores};
use crate::memory_plan::{MemoryPlan, SavedTensors};

/// What a loss does with the entropy of the whole distribution at each target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EntropyUse {
    /// The entropy is not computed.
    None,
    /// The entropy is computed, but no gradient flows through it.
    Measured,
    /// The loss depends on the entropy. The logits are then computed twice.
    Trained,
}

/// Adds gradients of an adapter to a flat fp32 buffer.
pub struct Backprop<'a> {
    decoder: &'a Decoder,
    trained: TrainedAdapter<'a>,
    plan: MemoryPlan,
}

impl<'a> Backprop<'a> {
    /// `gradient` is laid out as the adapter's values. Every layer saves `keep` for the backward
    /// pass, until [`Backprop::set_plan`] is called.
    pub fn new(
        decoder: &'a Decoder,
        adapter: &'a Adapter,
        gradient: &'a Tensor,
        keep: SavedTensors,
    ) -> Self {
        let plan = MemoryPlan::uniform(keep, decoder.config());
        let prepared = decoder.backbone.prepare(adapter);
        Self { decoder, trained: TrainedAdapter { adapter, prepared, gradient }, plan }
    }

    /// Sets what later forward passes save for the backward pass. The plan changes no gradient.
    pub fn set_plan(&mut self, plan: MemoryPlan) {
        self.plan = plan;
    }

    /// Takes the tokens that later rows will continue. The native backend runs them only once.
    pub fn prefix(&self, ids: &[u32]) -> Prefix {
        self.training().prefix(ids, self.plan)
    }

    /// Runs one micro-batch forward and backward, and adds the gradient of `loss` to the buffer.
    ///
    /// `loss` maps the log-probabilities of the rows' targets, `[N]`, to a scalar. It also gets the
    /// entropy at each target, `[N]`, if `entropy` asks for that. The rows must have at least one
    /// target between them.
    pub fn accumulate(
        &self,
        rows: &[Row],
        prefix: Option<&mut Prefix>,
        entropy: EntropyUse,
        loss: impl FnOnce(&Tensor, Option<&Tensor>) -> Tensor,
    ) {
        let targets = self.decoder.target_ids(rows);
        let head = &self.decoder.head;
        let loss_gradient =
            |states: &Tensor| gradient_of_states(head, states, &targets, entropy, loss);
        self.training().accumulate(rows, prefix, self.plan, Box::new(loss_gradient));
    }

    /// Adds the gradient that reaches the adapter through a prefix.
    pub fn finish(&self, prefix: Prefix) {
        self.training().finish(prefix);
    }

    fn training(&self) -> Box<dyn Training + '_> {
        self.decoder.backbone.training(&self.trained)
    }
}

/// The gradient of `loss` with respect to the final `states`. Both are `[N, hidden]`.
fn gradient_of_states(
    head: &Head,
    states: &Tensor,
    targets: &Tensor,
    entropy: EntropyUse,
    loss: impl FnOnce(&Tensor, Option<&Tensor>) -> Tensor,
) -> Tensor {
    let trains_entropy = entropy == EntropyUse::Trained;
    let first_pass = Softmax {
        entropy: entropy != EntropyUse::None,
        gradient: !trains_entropy,
        ..Softmax::default()
    };
    let Scores { logprobs, entropies, gradients } = head.score(states, targets, first_pass);

    let mut leaves = vec![logprobs.set_requires_grad(true)];
    if trains_entropy && let Some(entropies) = &entropies {
        leaves.push(entropies.set_requires_grad(true));
    }
    let total = with_grad(|| loss(&logprobs, entropies.as_ref()));
    // The loss's derivative by each log-probability, `[N, 1]`, or by each entropy too, `[N, 2]`.
    let weights = Tensor::stack(&Tensor::run_backward(&[total], &leaves, false, false), 1);

    if let Some(mut grad_states) = gradients {
        grad_states *= weights;
        return grad_states;
    }

    // The two gradients are mixed in the logits, so the weights had to be known first.
    let second_pass = Softmax { gradient: true, weights: Some(&weights), ..Softmax::default() };
    head.score(states, targets, second_pass).gradients.expect("gradients were asked for")
}
