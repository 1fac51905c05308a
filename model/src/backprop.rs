//! Gradients of the adapter, one layer at a time.
//!
//! Many sequences can share a prefix: the gradients of its keys and values are summed over them,
//! and then enter the prefix's own backward pass.

use arc_ops::{Attention, KeysValues, Ops};
use tch::{Kind, Tensor, with_grad};

use crate::adapter::Adapter;
use crate::block::{Activations, Attend, Hidden};
use crate::decoder::Decoder;
use crate::low_rank::LowRank;
use crate::memory_plan::{MemoryPlan, SavedTensors};
use crate::pack::{Pack, Row};
use crate::tape::Tape;

/// Adds gradients of an adapter to a flat fp32 buffer.
pub struct Backprop<'a> {
    decoder: &'a Decoder,
    adapter: &'a Adapter,
    lora: Vec<Vec<LowRank>>,
    gradient: &'a Tensor,
    plan: MemoryPlan,
}

/// Tokens that several rows continue, computed once. Hand it to [`Backprop::finish`] after them.
#[must_use]
pub struct Prefix {
    pack: Pack,
    tape: Tape,
    shared: Vec<Shared>,
}

/// A prefix's keys and values in one layer.
struct Shared {
    cached: KeysValues,
    /// Summed over the rows so far, in fp32.
    gradient: KeysValues,
}

struct PackAttention<'a> {
    ops: &'a dyn Ops,
    pack: &'a Pack,
    role: Role<'a>,
}

enum Role<'a> {
    /// Rows, with the prefix that they continue if there is one.
    Rows(Option<&'a mut Shared>),
    /// A prefix going forward, which adds its keys and values to this list.
    NewPrefix(&'a mut Vec<Shared>),
    /// A prefix going backward, with what its rows have left.
    FinishedPrefix(Shared),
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
        Self { decoder, adapter, lora: adapter.arranged(), gradient, plan }
    }

    /// Sets what the forward passes from now on keep. It changes no gradient.
    pub fn set_plan(&mut self, plan: MemoryPlan) {
        self.plan = plan;
    }

    /// Runs the tokens that later rows will continue.
    pub fn prefix(&self, ids: &[u32]) -> Prefix {
        let (pack, mut hidden) = self.decoder.pack(&[Row { ids, targets: Vec::new() }], 0);
        let (mut tape, mut shared) = (Tape::new(self.plan), Vec::new());
        for layer in 0..self.lora.len() {
            hidden = self.forward(layer, &pack, Role::NewPrefix(&mut shared), hidden, &mut tape);
        }
        Prefix { pack, tape, shared }
    }

    /// Adds the gradient of `loss`, which maps the log-probabilities of the rows' targets to one
    /// number. The rows must have at least one target between them.
    pub fn accumulate(
        &self,
        rows: &[Row],
        prefix: Option<&mut Prefix>,
        loss: impl FnOnce(&Tensor) -> Tensor,
    ) {
        let start = prefix.as_ref().map_or(0, |prefix| prefix.pack.lengths[0] as usize);
        let shared = prefix.map_or(&mut [][..], |prefix| &mut prefix.shared);
        // Before the layers are queued, as a copy to a GPU waits for them.
        let (places, targets) = self.decoder.targets(rows);
        let ((pack, mut hidden), mut tape) = (self.decoder.pack(rows, start), Tape::new(self.plan));
        for layer in 0..self.lora.len() {
            hidden =
                self.forward(layer, &pack, Role::Rows(shared.get_mut(layer)), hidden, &mut tape);
        }
        let grad_states = self.through_head(hidden, &places, &targets, loss);
        let mut grad = self.zeros(&pack).index_add_(0, &places, &grad_states);
        drop(grad_states);
        while let Some((layer, activations)) = tape.pop() {
            grad =
                self.backward(layer, &pack, Role::Rows(shared.get_mut(layer)), activations, &grad);
        }
    }

    /// Adds the gradient that reaches the adapter through a prefix.
    pub fn finish(&self, Prefix { pack, mut tape, mut shared }: Prefix) {
        let mut grad = self.zeros(&pack);
        while let Some(((layer, activations), shared)) = tape.pop().zip(shared.pop()) {
            grad = self.backward(layer, &pack, Role::FinishedPrefix(shared), activations, &grad);
        }
    }

    fn forward(
        &self,
        layer: usize,
        pack: &Pack,
        role: Role,
        hidden: Hidden,
        tape: &mut Tape,
    ) -> Hidden {
        let block = self.decoder.block(layer, &self.lora, &pack.angles);
        let (hidden, activations) =
            block.forward(hidden, &mut PackAttention { ops: block.ops, pack, role });
        tape.push(activations);
        hidden
    }

    fn backward(
        &self,
        layer: usize,
        pack: &Pack,
        role: Role,
        activations: Activations,
        grad_out: &Tensor,
    ) -> Tensor {
        let block = self.decoder.block(layer, &self.lora, &pack.angles);
        let sums = self.adapter.by_product(self.gradient, layer);
        let mut attention = PackAttention { ops: block.ops, pack, role };
        block.backward(activations, grad_out, &sums, &mut attention)
    }

    fn zeros(&self, pack: &Pack) -> Tensor {
        let shape = [pack.lengths.iter().sum(), self.decoder.config.hidden_size];
        Tensor::zeros(shape, self.decoder.runtime.options())
    }

    /// The gradient of the loss by the last layer's states at `places`.
    fn through_head(
        &self,
        hidden: Hidden,
        places: &Tensor,
        targets: &Tensor,
        loss: impl FnOnce(&Tensor) -> Tensor,
    ) -> Tensor {
        let decoder = self.decoder;
        let (states, normed) = decoder.final_states(hidden, places);
        let (logprobs, mut grad_normed) = decoder.target_logprobs_and_gradients(&normed, targets);
        let logprobs = [logprobs.set_requires_grad(true)];
        let grad_logprobs =
            Tensor::run_backward(&[with_grad(|| loss(&logprobs[0]))], &logprobs, false, false);
        grad_normed *= grad_logprobs[0].unsqueeze(1);
        decoder.runtime.ops().rms_norm_backward(&states, decoder.final_norm(), &grad_normed, None)
    }
}

impl Attend for PackAttention<'_> {
    fn forward(&mut self, queries: &Tensor, own: &KeysValues) -> Attention {
        let prefix = match &mut self.role {
            Role::Rows(shared) => shared.as_ref().map(|shared| &shared.cached),
            Role::NewPrefix(layers) => {
                // Copies: the values are a view that the backward pass overwrites.
                let zeros = |x: &Tensor| Tensor::zeros(x.size(), (Kind::Float, x.device()));
                layers.push(Shared { cached: own.map(Tensor::copy), gradient: own.map(zeros) });
                None
            }
            Role::FinishedPrefix(_) => None,
        };
        self.ops.attention(self.pack.sequences(queries, own, prefix))
    }

    fn backward(
        &mut self,
        queries: &Tensor,
        own: &KeysValues,
        forward: &Attention,
        grad_out: &Tensor,
    ) -> (Tensor, KeysValues) {
        let (prefix, grad_prefix) = match &mut self.role {
            Role::Rows(Some(Shared { cached, gradient })) => (Some(&*cached), Some(gradient)),
            _ => (None, None),
        };
        let sequences = self.pack.sequences(queries, own, prefix);
        let (grad_queries, mut grad_own) =
            self.ops.attention_backward(sequences, forward, grad_out, grad_prefix);
        if let Role::FinishedPrefix(shared) = &self.role {
            grad_own += &shared.gradient;
        }
        (grad_queries, grad_own)
    }
}
