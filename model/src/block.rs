//! One block, forward and back. The way back is written out, and not left to autograd: it then
//! keeps less, needs no second run of the last product, and expands a quantised matrix
//! only while it is used.

use tch::Tensor;

use crate::adapter::LowRank;
use crate::attention::KeysValues;
use crate::decoder::{Decoder, Layer};
use crate::rope::Rope;

/// The places of a block's products in [`crate::ModelConfig::projections`].
const QKV: usize = 0;
const OUTPUT: usize = 1;
const GATE_UP: usize = 2;
const DOWN: usize = 3;

/// A layer, with its part of an adapter, over certain positions.
#[derive(Clone, Copy)]
pub(crate) struct Block<'a> {
    pub(crate) decoder: &'a Decoder,
    pub(crate) layer: &'a Layer,
    pub(crate) lora: Option<&'a [LowRank]>,
    pub(crate) rope: &'a Rope,
}

/// A forward pass up to its last product.
pub(crate) struct Activations {
    input: Tensor,
    normed_input: Tensor,
    /// Queries and keys before Qwen3's norms.
    unnormed: Option<[Tensor; 2]>,
    attended: Tensor,
    middle: Tensor,
    normed_middle: Tensor,
    gate_up: Tensor,
    gated: Tensor,
}

impl Block<'_> {
    /// Takes `[T, hidden]`. Training and sampling differ only in `attend`, which maps queries
    /// `[T, H, D]` and the tokens' own keys and values to `[T, H, D]`.
    pub(crate) fn forward(
        &self,
        input: Tensor,
        attend: impl FnOnce(&Tensor, KeysValues) -> Tensor,
    ) -> Activations {
        let Self { decoder, layer, rope, .. } = *self;
        let (heads, groups) =
            (decoder.config.num_attention_heads, decoder.config.num_key_value_heads);
        let normed_input = decoder.norm(&input, &layer.input_layernorm);
        let parts = self
            .linear(QKV, &normed_input)
            .view([-1, heads + 2 * groups, decoder.config.head_dim])
            .split_with_sizes([heads, groups, groups], 1);
        let [queries, keys, values] = [0, 1, 2].map(|part| parts[part].contiguous());
        drop(parts);
        let (placed, unnormed) = match &layer.head_norms {
            Some([q, k]) => {
                ([decoder.norm(&queries, q), decoder.norm(&keys, k)], Some([queries, keys]))
            }
            None => ([queries, keys], None),
        };
        let [queries, keys] = placed.map(|x| rope.apply(&x));
        let attended = attend(&queries, KeysValues { keys, values }).flatten(1, 2);
        let middle = self.linear(OUTPUT, &attended).g_add_(&input);

        let normed_middle = decoder.norm(&middle, &layer.post_attention_layernorm);
        let gate_up = self.linear(GATE_UP, &normed_middle);
        let gated = decoder.gate(&gate_up);
        Activations {
            input,
            normed_input,
            unnormed,
            attended,
            middle,
            normed_middle,
            gate_up,
            gated,
        }
    }

    pub(crate) fn output(&self, pass: &Activations) -> Tensor {
        self.linear(DOWN, &pass.gated).g_add_(&pass.middle)
    }

    /// The gradient of the input from that of the output. The adapter's is added to `sums`, a
    /// tensor for each product. `attend` does the same for attention.
    pub(crate) fn backward(
        &self,
        pass: Activations,
        upstream: &Tensor,
        sums: &[Tensor],
        attend: impl FnOnce(&Tensor) -> (Tensor, KeysValues),
    ) -> Tensor {
        let Self { decoder, layer, rope, .. } = *self;
        // These take their tensors, so each is freed as soon as it has been used.
        let through = |product: usize, x: Tensor, upstream: &Tensor| {
            let gradient = upstream.mm(&layer.linear[product].matrix());
            match self.lora {
                Some(lora) => lora[product].backward(gradient, &x, upstream, &sums[product]),
                None => gradient,
            }
        };
        let through_gate =
            |gate_up: Tensor, upstream: Tensor| decoder.gate_gradient(&gate_up, &upstream);

        let by_normed = through(
            GATE_UP,
            pass.normed_middle,
            &through_gate(pass.gate_up, through(DOWN, pass.gated, upstream)),
        );
        let by_middle = decoder
            .norm_gradient(&pass.middle, &layer.post_attention_layernorm, &by_normed)
            .g_add_(upstream);

        let shape = [-1, decoder.config.num_attention_heads, decoder.config.head_dim];
        let (by_queries, by_own) = attend(&through(OUTPUT, pass.attended, &by_middle).view(shape));
        let mut by_placed = [by_queries, by_own.keys].map(|gradient| rope.undo(&gradient));
        if let Some((unnormed, weights)) = pass.unnormed.zip(layer.head_norms.as_ref()) {
            by_placed =
                [0, 1].map(|i| decoder.norm_gradient(&unnormed[i], &weights[i], &by_placed[i]));
        }
        let by_parts =
            Tensor::cat(&[&by_placed[0], &by_placed[1], &by_own.values], 1).flatten(1, 2);
        let by_normed = through(QKV, pass.normed_input, &by_parts);
        decoder.norm_gradient(&pass.input, &layer.input_layernorm, &by_normed).g_add_(&by_middle)
    }

    fn linear(&self, product: usize, x: &Tensor) -> Tensor {
        let base = self.layer.linear[product].apply(x, self.decoder.runtime);
        match self.lora {
            Some(lora) => lora[product].add_to(base, x),
            None => base,
        }
    }
}
