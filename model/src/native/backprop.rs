//! Gradients of the adapter, one layer at a time.
//!
//! Many sequences can share a prefix: the gradients of its keys and values are summed over them,
//! and then enter the prefix's own backward pass.

use arc_ops::{Attention, KeysValues, Ops};
use tch::{Kind, Tensor};

use super::block::{Activations, Attend, Hidden};
use super::layers::Native;
use super::low_rank::{LowRank, by_product};
use super::pack::Pack;
use super::tape::Tape;
use crate::adapter::Adapter;
use crate::backbone::{OWN_PREFIX, Prefix, Row, ThroughHead, Trained, Training};
use crate::memory_plan::MemoryPlan;

pub(super) struct NativeTraining<'a> {
    model: &'a Native,
    adapter: &'a Adapter,
    lora: &'a [Vec<LowRank>],
    gradient: &'a Tensor,
}

struct ComputedPrefix {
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

impl Training for NativeTraining<'_> {
    fn prefix(&self, ids: &[u32], plan: MemoryPlan) -> Prefix {
        let (pack, mut hidden) = self.model.pack(&[Row { ids, targets: Vec::new() }], 0);
        let (mut tape, mut shared) = (Tape::new(plan), Vec::new());
        for layer in 0..self.lora.len() {
            hidden = self.forward(layer, &pack, Role::NewPrefix(&mut shared), hidden, &mut tape);
        }
        Prefix(Box::new(ComputedPrefix { pack, tape, shared }))
    }

    fn accumulate(
        &self,
        rows: &[Row],
        prefix: Option<&mut Prefix>,
        plan: MemoryPlan,
        head: ThroughHead,
    ) {
        let prefix = prefix.map(|it| it.0.downcast_mut::<ComputedPrefix>().expect(OWN_PREFIX));
        let start = prefix.as_ref().map_or(0, |prefix| prefix.pack.lengths[0] as usize);
        let shared = prefix.map_or(&mut [][..], |prefix| &mut prefix.shared);
        let places = self.model.places(rows);
        let ((pack, mut hidden), mut tape) = (self.model.pack(rows, start), Tape::new(plan));
        for layer in 0..self.lora.len() {
            hidden =
                self.forward(layer, &pack, Role::Rows(shared.get_mut(layer)), hidden, &mut tape);
        }
        let grad_states = {
            let (states, normed) = self.model.final_states(hidden, &places);
            let (ops, norm) = (self.model.runtime.ops(), self.model.final_norm());
            ops.rms_norm_backward(&states, norm, &head(&normed), None)
        };
        let mut grad = self.zeros(&pack).index_add_(0, &places, &grad_states);
        drop(grad_states);
        while let Some((layer, activations)) = tape.pop() {
            grad =
                self.backward(layer, &pack, Role::Rows(shared.get_mut(layer)), activations, &grad);
        }
    }

    fn finish(&self, prefix: Prefix) {
        let ComputedPrefix { pack, mut tape, mut shared } = *prefix.0.downcast().expect(OWN_PREFIX);
        let mut grad = self.zeros(&pack);
        while let Some(((layer, activations), shared)) = tape.pop().zip(shared.pop()) {
            grad = self.backward(layer, &pack, Role::FinishedPrefix(shared), activations, &grad);
        }
    }
}

impl<'a> NativeTraining<'a> {
    pub(super) fn new(model: &'a Native, trained: &'a Trained) -> Self {
        let lora: &Vec<_> = trained.prepared.downcast_ref().expect("this back end prepared it");
        Self { model, adapter: trained.adapter, lora, gradient: trained.gradient }
    }

    fn forward(
        &self,
        layer: usize,
        pack: &Pack,
        role: Role,
        hidden: Hidden,
        tape: &mut Tape,
    ) -> Hidden {
        let block = self.model.block(layer, self.lora, &pack.angles);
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
        let block = self.model.block(layer, self.lora, &pack.angles);
        let sums = by_product(self.adapter, self.gradient, layer);
        let mut attention = PackAttention { ops: block.ops, pack, role };
        block.backward(activations, grad_out, &sums, &mut attention)
    }

    fn zeros(&self, pack: &Pack) -> Tensor {
        let shape = [pack.lengths.iter().sum(), self.model.config.hidden_size];
        Tensor::zeros(shape, self.model.runtime.options())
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
