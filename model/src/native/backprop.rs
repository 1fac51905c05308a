//! The native backend's training passes: forward through all layers, and then backward one layer at
//! a time, adding to the adapter's gradient.
//!
//! Many sequences can share a prefix, which runs only once. The gradients of the prefix's keys and
//! values are summed over those sequences, and the sums then enter the prefix's own backward pass.

use arc_ops::{Attention, KeysValues, Ops};
use tch::{Kind, Tensor};

use super::block::{Activations, Attend, Hidden, Normed};
use super::layers::NativeModel;
use super::low_rank::{LowRank, layer_values_by_group};
use super::pack::Pack;
use super::tape::Tape;
use crate::adapter::Adapter;
use crate::backbone::{LossGradient, OWN_PREFIX, Prefix, Row, TrainedAdapter, Training};
use crate::memory_plan::MemoryPlan;

pub(super) struct NativeTraining<'a> {
    model: &'a NativeModel,
    adapter: &'a Adapter,
    /// By layer, and then by group of projections.
    lora: &'a [Vec<LowRank>],
    /// The flat fp32 buffer for the adapter's gradient.
    gradient: &'a Tensor,
}

/// A prefix between its forward pass and its backward pass.
struct ComputedPrefix {
    pack: Pack,
    tape: Tape,
    layers: Vec<PrefixLayer>,
}

/// A prefix's keys and values in one layer, `[T, G, D]` each.
struct PrefixLayer {
    cached: KeysValues,
    /// The gradient of `cached`, summed in fp32 over the rows so far.
    gradient: KeysValues,
}

/// One layer's attention over a pack.
struct PackAttention<'a> {
    ops: &'a dyn Ops,
    pack: &'a Pack,
    role: Role<'a>,
}

/// What the pack's tokens are, which decides what attention does about a prefix.
enum Role<'a> {
    /// Rows, with the prefix that they continue if there is one.
    Rows(Option<&'a mut PrefixLayer>),
    /// A prefix in its forward pass, which appends each layer's keys and values to this list.
    NewPrefix(&'a mut Vec<PrefixLayer>),
    /// A prefix in its backward pass, with the gradient that its rows have summed.
    FinishedPrefix(PrefixLayer),
}

impl Training for NativeTraining<'_> {
    fn prefix(&self, ids: &[u32], plan: MemoryPlan) -> Prefix {
        let (pack, mut hidden) = self.model.pack(&[Row { ids, targets: Vec::new() }], 0);
        let mut tape = Tape::new(plan);
        let mut layers = Vec::new();

        for layer in 0..self.lora.len() {
            let role = Role::NewPrefix(&mut layers);
            hidden = self.forward_layer(layer, &pack, role, hidden, &mut tape);
        }
        Prefix(Box::new(ComputedPrefix { pack, tape, layers }))
    }

    fn accumulate(
        &self,
        rows: &[Row],
        prefix: Option<&mut Prefix>,
        plan: MemoryPlan,
        loss_gradient: LossGradient,
    ) {
        let prefix =
            prefix.map(|prefix| prefix.0.downcast_mut::<ComputedPrefix>().expect(OWN_PREFIX));
        let prefix_tokens = prefix.as_ref().map_or(0, |prefix| prefix.pack.lengths[0] as usize);
        let prefix_layers: &mut [PrefixLayer] = match prefix {
            Some(prefix) => &mut prefix.layers,
            None => &mut [],
        };

        let indices = self.model.predicting_indices(rows); // [N]
        let (pack, mut hidden) = self.model.pack(rows, prefix_tokens);
        let mut tape = Tape::new(plan);
        for layer in 0..self.lora.len() {
            let role = Role::Rows(prefix_layers.get_mut(layer));
            hidden = self.forward_layer(layer, &pack, role, hidden, &mut tape);
        }

        let grad_states = self.through_final_norm(hidden, &indices, loss_gradient); // [N, hidden]
        let mut grad = self.zero_gradient(&pack).index_add_(0, &indices, &grad_states);
        drop(grad_states);

        while let Some((layer, activations)) = tape.pop() {
            let role = Role::Rows(prefix_layers.get_mut(layer));
            grad = self.backward_layer(layer, &pack, role, activations, &grad);
        }
    }

    fn finish(&self, prefix: Prefix) {
        let ComputedPrefix { pack, mut tape, mut layers } = *prefix.0.downcast().expect(OWN_PREFIX);

        // A prefix has no targets, so its gradient comes only through its keys and values.
        let mut grad = self.zero_gradient(&pack);
        while let Some((layer, activations)) = tape.pop() {
            let role = Role::FinishedPrefix(layers.pop().expect("each layer has keys and values"));
            grad = self.backward_layer(layer, &pack, role, activations, &grad);
        }
    }
}

impl<'a> NativeTraining<'a> {
    pub(super) fn new(model: &'a NativeModel, trained: &'a TrainedAdapter) -> Self {
        let lora: &Vec<Vec<LowRank>> =
            trained.prepared.downcast_ref().expect("the native backend prepared the adapter");
        Self { model, adapter: trained.adapter, lora, gradient: trained.gradient }
    }

    fn forward_layer(
        &self,
        layer: usize,
        pack: &Pack,
        role: Role,
        hidden: Hidden,
        tape: &mut Tape,
    ) -> Hidden {
        let block = self.model.block(layer, self.lora, &pack.angles);
        let mut attention = PackAttention { ops: block.ops, pack, role };
        let (hidden, activations) = block.forward(hidden, &mut attention);
        tape.push(activations);
        hidden
    }

    /// The loss's gradient with respect to the last layer's output at `indices`, `[N, hidden]`.
    fn through_final_norm(
        &self,
        hidden: Hidden,
        indices: &Tensor,
        loss_gradient: LossGradient,
    ) -> Tensor {
        let Normed { states, normed } = self.model.final_states(hidden, indices);
        let ops = self.model.runtime.ops();
        ops.rms_norm_backward(&states, self.model.final_norm(), &loss_gradient(&normed), None)
    }

    /// Maps the gradient of the layer's output to the gradient of its input, `[T, hidden]` each.
    fn backward_layer(
        &self,
        layer: usize,
        pack: &Pack,
        role: Role,
        activations: Activations,
        grad_out: &Tensor,
    ) -> Tensor {
        let block = self.model.block(layer, self.lora, &pack.angles);
        let lora_gradients = layer_values_by_group(self.adapter, self.gradient, layer);
        let mut attention = PackAttention { ops: block.ops, pack, role };
        block.backward(activations, grad_out, &lora_gradients, &mut attention)
    }

    /// `[T, hidden]`
    fn zero_gradient(&self, pack: &Pack) -> Tensor {
        let tokens = pack.lengths.iter().sum();
        Tensor::zeros([tokens, self.model.config.hidden_size], self.model.runtime.options())
    }
}

impl PrefixLayer {
    fn new(keys_values: &KeysValues) -> Self {
        // A copy, because the values are a view of a tensor that the backward pass overwrites.
        let cached = keys_values.map(Tensor::copy);
        let gradient = keys_values.map(|x| Tensor::zeros(x.size(), (Kind::Float, x.device())));
        Self { cached, gradient }
    }
}

impl Attend for PackAttention<'_> {
    fn forward(&mut self, queries: &Tensor, own: &KeysValues) -> Attention {
        let prefix = match &mut self.role {
            Role::Rows(prefix) => prefix.as_ref().map(|prefix| &prefix.cached),
            Role::NewPrefix(layers) => {
                layers.push(PrefixLayer::new(own));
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
            Role::Rows(Some(PrefixLayer { cached, gradient })) => (Some(&*cached), Some(gradient)),
            _ => (None, None),
        };
        let sequences = self.pack.sequences(queries, own, prefix);
        let (grad_queries, mut grad_own) =
            self.ops.attention_backward(sequences, forward, grad_out, grad_prefix);

        if let Role::FinishedPrefix(prefix) = &self.role {
            grad_own += &prefix.gradient;
        }
        (grad_queries, grad_own)
    }
}
