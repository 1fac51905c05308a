//! The seam between a model's layers and all that lies above them: the output layer, losses and
//! the optimiser. A failure panics, as in tch.

use std::any::Any;

use arc_ops::KeysValues;
use tch::Tensor;

use crate::adapter::Adapter;
use crate::head::Head;
use crate::memory_plan::MemoryPlan;
use crate::sampler::generator::Generator;

/// One sequence, or what follows its prefix.
pub struct Row<'a> {
    pub ids: &'a [u32],
    /// The places in `ids` whose log-probabilities are wanted. The first token cannot be one.
    pub targets: Vec<usize>,
}

/// A prefix that needs no gradient.
#[derive(Default)]
pub struct Context {
    pub(crate) ids: Vec<u32>,
    /// By layer, if the back end has computed them.
    pub(crate) shared: Vec<KeysValues>,
}

/// Tokens that several rows continue. Hand it to [`crate::Backprop::finish`] after them.
#[must_use]
pub struct Prefix(pub(crate) Box<dyn Any + Send>);

/// A back end's own form of an adapter.
pub(crate) type Prepared = Box<dyn Any + Send>;

/// An adapter, and the buffer that passes add its gradient to.
pub(crate) struct Trained<'a> {
    pub(crate) adapter: &'a Adapter,
    pub(crate) prepared: Prepared,
    pub(crate) gradient: &'a Tensor,
}

/// Maps the final states that predict the targets, `[N, hidden]`, to their gradient.
pub(crate) type ThroughHead<'a> = Box<dyn FnOnce(&Tensor) -> Tensor + 'a>;

pub(crate) trait Backbone: Send {
    fn context(&self, adapter: Option<&Adapter>, ids: &[u32]) -> Context;

    /// The final states that predict the rows' targets, `[N, hidden]`.
    fn states(&self, adapter: Option<&Adapter>, context: &Context, rows: &[Row]) -> Tensor;

    /// Puts the adapter into the form that [`Backbone::passes`] take.
    fn prepare(&self, adapter: &Adapter) -> Prepared;

    fn passes<'a>(&'a self, trained: &'a Trained) -> Box<dyn Training + 'a>;

    /// A sampler on the same weights.
    fn generator(&self, head: &Head) -> Box<dyn Generator>;

    /// Where ranks share the weights, makes dummy passes for as long as any other has real ones.
    fn wait_for_others(&self, _with_backward: bool) {}

    /// Frees what a pass held when memory ran out, and has any ranks that share the weights give
    /// theirs up too.
    fn abandon_pass(&self) {}
}

pub(crate) trait Training {
    fn prefix(&self, ids: &[u32], plan: MemoryPlan) -> Prefix;

    fn accumulate(
        &self,
        rows: &[Row],
        prefix: Option<&mut Prefix>,
        plan: MemoryPlan,
        head: ThroughHead,
    );

    fn finish(&self, prefix: Prefix);
}

impl Row<'_> {
    /// The places that predict the targets, if the row begins at `start`.
    pub(crate) fn places(&self, start: usize) -> impl Iterator<Item = usize> {
        assert!(!self.targets.contains(&0), "nothing predicts a row's first token");
        self.targets.iter().map(move |target| start + target - 1)
    }
}

pub(crate) const OWN_PREFIX: &str = "a prefix goes back to the back end that made it";
