//! One block, forward and backward. The backward pass is written out, and not left to autograd: it
//! then keeps only the results of products and of attention, recomputes whichever of those were
//! dropped, and expands a quantised matrix only while it is used.

use arc_ops::{Angles, Attention, KeysValues, Norm, Ops};
use tch::Tensor;

use super::low_rank::LowRank;
use crate::config::ModelConfig;
use crate::linear::Linear;

/// The places of a block's products in [`crate::ModelConfig::projections`].
const QKV: usize = 0;
const OUTPUT: usize = 1;
const GATE_UP: usize = 2;
const DOWN: usize = 3;

pub(crate) struct Layer {
    pub(crate) input_layernorm: Tensor,
    pub(crate) post_attention_layernorm: Tensor,
    /// Qwen3's `q_norm` and `k_norm`.
    pub(crate) head_norms: Option<[Tensor; 2]>,
    /// Qwen2's, stacked.
    pub(crate) qkv_bias: Option<Tensor>,
    /// Stacked as [`ModelConfig::projections`] groups them.
    pub(crate) linear: Vec<Linear>,
}

/// A layer, with its part of an adapter, over certain positions.
#[derive(Clone, Copy)]
pub(crate) struct Block<'a> {
    pub(crate) ops: &'a dyn Ops,
    pub(crate) config: &'a ModelConfig,
    pub(crate) layer: &'a Layer,
    pub(crate) lora: Option<&'a [LowRank]>,
    pub(crate) angles: &'a Angles,
}

/// Hidden states `[T, hidden]`, as two terms that the next norm adds while it reads them.
pub(crate) struct Hidden {
    residual: Tensor,
    branch: Option<Tensor>,
}

pub(crate) struct Activations {
    pub(crate) input: Tensor,
    /// Without it, attention is recomputed.
    pub(crate) attention: Option<Attention>,
    /// Without them, three of the four products are recomputed.
    pub(crate) products: Option<Products>,
}

pub(crate) struct Products {
    qkv: Product,
    /// With the block's input added.
    middle: Product,
    gate_up: Product,
    down_low: Option<Tensor>,
}

struct Product {
    out: Tensor,
    /// The adapter's projection of the product's input.
    low: Option<Tensor>,
}

pub(crate) trait Attend {
    fn forward(&mut self, queries: &Tensor, own: &KeysValues) -> Attention;

    /// The gradients of the queries, and of the keys and values.
    fn backward(
        &mut self,
        queries: &Tensor,
        own: &KeysValues,
        forward: &Attention,
        grad_out: &Tensor,
    ) -> (Tensor, KeysValues);
}

impl Hidden {
    pub(crate) fn new(states: Tensor) -> Self {
        Self { residual: states, branch: None }
    }

    pub(crate) fn select(self, places: &Tensor) -> Self {
        let select = |all: Tensor| all.index_select(0, places);
        Self { residual: select(self.residual), branch: self.branch.map(select) }
    }

    /// The states, and their norm.
    pub(crate) fn normed(self, ops: &dyn Ops, norm: Norm) -> (Tensor, Tensor) {
        match self.branch {
            Some(branch) => ops.add_rms_norm(branch, &self.residual, norm),
            None => (self.residual.shallow_clone(), ops.rms_norm(&self.residual, norm)),
        }
    }
}

impl Block<'_> {
    /// A forward pass that keeps nothing. `attend` maps queries `[T, H, D]` and the tokens' own
    /// keys and values to `[T, H, D]`.
    pub(crate) fn infer(
        &self,
        hidden: Hidden,
        attend: impl FnOnce(&Tensor, KeysValues) -> Tensor,
    ) -> Hidden {
        let (input, normed) = hidden.normed(self.ops, self.input_norm());
        let (queries, own) = self.rotated(&self.product(QKV, &normed).out);
        let (middle, normed) = self.middle(&input, &attend(&queries, own));
        let gated = self.ops.swiglu(&self.product(GATE_UP, &normed).out);
        Hidden { residual: middle.out, branch: Some(self.product(DOWN, &gated).out) }
    }

    /// A forward pass with all that [`Block::backward`] can use.
    pub(crate) fn forward(
        &self,
        hidden: Hidden,
        attend: &mut impl Attend,
    ) -> (Hidden, Activations) {
        let (input, normed) = hidden.normed(self.ops, self.input_norm());
        let (attention, mut products) = self.up_to_gate(&input, normed, None, attend);
        let down = self.product(DOWN, &self.ops.swiglu(&products.gate_up.out));
        products.down_low = down.low;
        let output =
            Hidden { residual: products.middle.out.shallow_clone(), branch: Some(down.out) };
        (output, Activations { input, attention: Some(attention), products: Some(products) })
    }

    /// The gradient of the input from that of the output. The adapter's is added to `sums`, a
    /// tensor for each product. Each scope frees its tensors before the next makes more.
    pub(crate) fn backward(
        &self,
        Activations { input, attention, products }: Activations,
        grad_out: &Tensor,
        sums: &[Tensor],
        attend: &mut impl Attend,
    ) -> Tensor {
        let (ops, input_norm, middle_norm) = (self.ops, self.input_norm(), self.middle_norm());
        let (attention, Products { qkv, middle, gate_up, down_low }) = match (attention, products) {
            (Some(attention), Some(products)) => (attention, products),
            (kept, _) => self.up_to_gate(&input, ops.rms_norm(&input, input_norm), kept, attend),
        };
        let through = |product: usize, x: Tensor, low: Option<Tensor>, grad_out: &Tensor| {
            let (grad_x, grad_low) = self.input_gradient(product, grad_out);
            self.accumulate(product, sums, (x, low), (grad_out, grad_low));
            grad_x
        };

        let grad_middle = {
            let (grad_gated, grad_low) = self.input_gradient(DOWN, grad_out);
            let (grad_gate_up, gated) = ops.swiglu_backward(gate_up.out, grad_gated);
            self.accumulate(DOWN, sums, (gated, down_low), (grad_out, grad_low));
            let normed = ops.rms_norm(&middle.out, middle_norm);
            let grad_normed = through(GATE_UP, normed, gate_up.low, &grad_gate_up);
            ops.rms_norm_backward(&middle.out, middle_norm, &grad_normed, Some(grad_out))
        };
        let grad_qkv = {
            let attended = attention.output.flatten(1, 2);
            let grad =
                through(OUTPUT, attended, middle.low, &grad_middle).view_as(&attention.output);
            let (queries, own) = self.rotated(&qkv.out);
            self.rotated_backward(qkv.out, attend.backward(&queries, &own, &attention, &grad))
        };
        let grad_normed = through(QKV, ops.rms_norm(&input, input_norm), qkv.low, &grad_qkv);
        ops.rms_norm_backward(&input, input_norm, &grad_normed, Some(&grad_middle))
    }

    /// The first three products. Attention runs unless its result is given.
    fn up_to_gate(
        &self,
        input: &Tensor,
        normed: Tensor,
        attention: Option<Attention>,
        attend: &mut impl Attend,
    ) -> (Attention, Products) {
        let qkv = self.product(QKV, &normed);
        drop(normed);
        let attention = attention.unwrap_or_else(|| {
            let (queries, own) = self.rotated(&qkv.out);
            attend.forward(&queries, &own)
        });
        let (middle, normed) = self.middle(input, &attention.output);
        let gate_up = self.product(GATE_UP, &normed);
        (attention, Products { qkv, middle, gate_up, down_low: None })
    }

    /// The states between attention and the MLP, and their norm.
    fn middle(&self, input: &Tensor, attended: &Tensor) -> (Product, Tensor) {
        let Product { out, low } = self.product(OUTPUT, &attended.flatten(1, 2));
        let (out, normed) = self.ops.add_rms_norm(out, input, self.middle_norm());
        (Product { out, low }, normed)
    }

    /// Queries, keys and values as attention takes them. The values stay a view.
    fn rotated(&self, qkv: &Tensor) -> (Tensor, KeysValues) {
        let [queries, keys, values] = self.split(qkv);
        let keys = self.ops.rope(&keys, self.head_norm(1), self.angles);
        (self.ops.rope(&queries, self.head_norm(0), self.angles), KeysValues { keys, values })
    }

    /// Turns `qkv` into its gradient.
    fn rotated_backward(&self, qkv: Tensor, (grad_queries, grad): (Tensor, KeysValues)) -> Tensor {
        let [mut queries, mut keys, mut values] = self.split(&qkv);
        self.ops.rope_backward(&mut queries, self.head_norm(0), self.angles, &grad_queries);
        self.ops.rope_backward(&mut keys, self.head_norm(1), self.angles, &grad.keys);
        values.copy_(&grad.values);
        qkv
    }

    fn split(&self, qkv: &Tensor) -> [Tensor; 3] {
        let [heads, groups, size] = self.config.heads();
        let parts =
            qkv.view([-1, heads + 2 * groups, size]).split_with_sizes([heads, groups, groups], 1);
        parts.try_into().expect("there are three sizes")
    }

    fn product(&self, product: usize, x: &Tensor) -> Product {
        let low = self.lora.map(|lora| lora[product].project(x));
        let up = self.lora.map(|lora| lora[product].up.tr());
        let mut out =
            self.layer.linear[product].forward(self.ops, x, low.as_ref().zip(up.as_ref()));
        if let Some(bias) = self.layer.qkv_bias.as_ref().filter(|_| product == QKV) {
            out += bias;
        }
        Product { out, low }
    }

    /// The gradient of a product's input, and the adapter's projection of that of its output.
    fn input_gradient(&self, product: usize, grad_out: &Tensor) -> (Tensor, Tensor) {
        let lora = self.trained(product);
        let grad_low = lora.project_gradient(grad_out);
        let update = Some((&grad_low, &lora.down));
        (self.layer.linear[product].backward(self.ops, grad_out, update), grad_low)
    }

    fn accumulate(
        &self,
        product: usize,
        sums: &[Tensor],
        (x, low): (Tensor, Option<Tensor>),
        (grad_out, grad_low): (&Tensor, Tensor),
    ) {
        let lora = self.trained(product);
        let low = low.unwrap_or_else(|| lora.project(&x));
        lora.accumulate(&sums[product], [&x, &low], [grad_out, &grad_low]);
    }

    fn trained(&self, product: usize) -> &LowRank {
        &self.lora.expect("only an adapter has a gradient")[product]
    }

    fn input_norm(&self) -> Norm<'_> {
        Norm { weight: &self.layer.input_layernorm, eps: self.config.rms_norm_eps }
    }

    fn middle_norm(&self) -> Norm<'_> {
        Norm { weight: &self.layer.post_attention_layernorm, eps: self.config.rms_norm_eps }
    }

    /// Of the queries for 0, and of the keys for 1.
    fn head_norm(&self, which: usize) -> Option<Norm<'_>> {
        let weights = self.layer.head_norms.as_ref()?;
        Some(Norm { weight: &weights[which], eps: self.config.rms_norm_eps })
    }
}
