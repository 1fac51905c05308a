//! The interface between a model's layers and all that lies above them: the output layer, losses
//! and the optimiser. Each backend implements it. A failure panics, as in tch.
//!
//! "Final states" are the hidden states after the last layer and the final norm.

use std::any::Any;

use arc_ops::KeysValues;
use tch::Tensor;

use crate::adapter::Adapter;
use crate::head::Head;
use crate::memory_plan::MemoryPlan;
use crate::sampler::generator::Generator;

/// The `expect` message for the downcast of a [`Prefix`].
pub(crate) const OWN_PREFIX: &str = "a prefix goes back to the backend that made it";

/// One sequence of a micro-batch. If the micro-batch has a shared prefix, the row holds only the
/// tokens after the prefix.
pub struct Row<'a> {
    pub ids: &'a [u32],
    /// The indices in `ids` of the tokens whose log-probabilities are wanted. Index 0 is not
    /// allowed.
    pub targets: Vec<usize>,
}

impl Row<'_> {
    /// For each target, the index of the token before it, whose final state predicts the target.
    /// `start` is the index of the row's first token in the micro-batch.
    pub(crate) fn predicting_indices(&self, start: usize) -> impl Iterator<Item = usize> {
        assert!(!self.targets.contains(&0), "nothing predicts a row's first token");
        self.targets.iter().map(move |target| start + target - 1)
    }
}

/// Tokens that several rows continue, in forward passes that need no gradient.
#[derive(Default)]
pub struct Context {
    pub(crate) ids: Vec<u32>,
    /// The tokens' keys and values in each layer. Empty if the backend does not share prefixes.
    pub(crate) keys_values: Vec<KeysValues>,
}

/// Tokens that several rows continue, in training. After the last of those rows, hand the prefix to
/// [`crate::Backprop::finish`], or its part of the gradient is lost.
#[must_use]
pub struct Prefix(pub(crate) Box<dyn Any + Send>);

/// An adapter in the form that a backend computes with. Only that backend knows the type.
pub(crate) type PreparedAdapter = Box<dyn Any + Send>;

/// The adapter that is being trained.
pub(crate) struct TrainedAdapter<'a> {
    pub(crate) adapter: &'a Adapter,
    pub(crate) prepared: PreparedAdapter,
    /// The flat fp32 buffer that backward passes add the adapter's gradient to.
    pub(crate) gradient: &'a Tensor,
}

/// Runs the output layer and the loss, forward and backward. It maps the final states that predict
/// the targets, `[N, hidden]`, to the loss's gradient with respect to those states.
pub(crate) type LossGradient<'a> = Box<dyn FnOnce(&Tensor) -> Tensor + 'a>;

/// A model's embedding, blocks and final norm.
pub(crate) trait Backbone: Send {
    /// Takes tokens that later calls of [`Backbone::states`] continue.
    fn context(&self, adapter: Option<&Adapter>, ids: &[u32]) -> Context;

    /// The final states that predict the rows' targets, `[N, hidden]`, without gradients.
    fn states(&self, adapter: Option<&Adapter>, context: &Context, rows: &[Row]) -> Tensor;

    /// Converts the adapter into the form that [`Backbone::training`] takes.
    fn prepare(&self, adapter: &Adapter) -> PreparedAdapter;

    fn training<'a>(&'a self, trained: &'a TrainedAdapter) -> Box<dyn Training + 'a>;

    /// The backend's part of a sampler. It shares this backbone's weights.
    fn generator(&self, head: &Head) -> Box<dyn Generator>;

    /// With sharded weights, every pass needs every rank. This makes dummy passes for as long as
    /// any other rank has real ones.
    fn wait_for_other_ranks(&self, _with_backward: bool) {}

    /// Frees what a pass held when memory ran out. With sharded weights, the other ranks abandon
    /// their passes too.
    fn abandon_pass(&self) {}
}

/// Forward and backward passes that add to the gradient of one [`TrainedAdapter`].
pub(crate) trait Training {
    /// Takes tokens that later rows continue.
    fn prefix(&self, ids: &[u32], plan: MemoryPlan) -> Prefix;

    /// Runs one micro-batch forward and backward.
    fn accumulate(
        &self,
        rows: &[Row],
        prefix: Option<&mut Prefix>,
        plan: MemoryPlan,
        loss_gradient: LossGradient,
    );

    /// Runs the prefix's backward pass, unless each row has run the prefix by itself.
    fn finish(&self, prefix: Prefix);
}
