//! One transformer block with LoRA, forward and backward:
//!
//! ```text
//! middle = input  + o_proj(attention(rope(qkv_proj(norm(input)))))
//! output = middle + down_proj(swiglu(gate_up_proj(norm(middle))))
//! ```
//!
//! The backward pass is written out, and not left to autograd. It therefore needs only the outputs
//! of the matmuls and of attention, recomputes whichever of those were dropped, and dequantises a
//! matrix only while it is used.
//!
//! When each tensor is dropped decides the peak memory, which `memory.rs` predicts. A named binding
//! lives to the end of its scope, so large intermediates are left unnamed on purpose.

use arc_ops::{Angles, Attention, KeysValues, LoraMatrices, Norm, Ops, WithLora};
use tch::Tensor;

use super::layer_weights::Layer;
use super::low_rank::LowRank;
use crate::config::ModelConfig;
use crate::linear::{Linear, LoraTerm, uses_decoding_kernels};
use crate::projections::{DOWN, GATE_UP, OUTPUT, QKV};

/// A layer's weights, with its part of an adapter and the RoPE angles of the tokens that it runs
/// on.
#[derive(Clone, Copy)]
pub(crate) struct Block<'a> {
    pub(crate) ops: &'a dyn Ops,
    pub(crate) config: &'a ModelConfig,
    pub(crate) layer: &'a Layer,
    /// By group of projections.
    pub(crate) lora: Option<&'a [LowRank]>,
    pub(crate) angles: &'a Angles,
}

/// Hidden states `[T, hidden]`, as the sum `residual + branch`. The addition is left to the next
/// norm, which fuses it.
pub(crate) struct Hidden {
    residual: Tensor,
    branch: Option<Tensor>,
}

/// Hidden states before and after an RMSNorm, `[T, hidden]` each.
pub(crate) struct Normed {
    pub(crate) states: Tensor,
    pub(crate) normed: Tensor,
}

/// What a block's forward pass saves for its backward pass.
pub(crate) struct Activations {
    /// `[T, hidden]`
    pub(crate) input: Tensor,
    /// If this is dropped, attention is recomputed.
    pub(crate) attention: Option<Attention>,
    /// If these are dropped, every matmul but `down_proj` is recomputed.
    pub(crate) matmuls: Option<Matmuls>,
}

/// The outputs of a block's matmuls that the backward pass needs.
pub(crate) struct Matmuls {
    /// `[T, (H + 2 * G) * D]`
    qkv: Projected,
    /// The output of `o_proj` with the block's input added, `[T, hidden]`.
    middle: Projected,
    /// `[T, 2 * intermediate]`
    gate_up: Projected,
    /// [`Projected::low`] of `down_proj`, whose own output is not needed.
    down_low: Option<Tensor>,
}

/// The result of one group of projections.
struct Projected {
    /// `[T, outputs]`
    out: Tensor,
    /// With an adapter, the group's input after LoRA's `A`s: `[T, parts * rank]`.
    low: Option<Tensor>,
}

/// The gradients that flow back through one group of projections.
struct ProjectionGradients {
    /// `[T, inputs]`
    input: Tensor,
    /// The gradient of [`Projected::low`].
    low: Tensor,
}

/// Attention in training. The implementation knows where sequences begin, and what prefix they
/// have. `own` is the keys and values of the same tokens as the queries.
pub(crate) trait Attend {
    fn forward(&mut self, queries: &Tensor, own: &KeysValues) -> Attention;

    /// Returns the gradient of `queries`, and the gradients of `own`.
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

    /// Keeps only the tokens at `indices`.
    pub(crate) fn select(self, indices: &Tensor) -> Self {
        let select = |term: Tensor| term.index_select(0, indices);
        Self { residual: select(self.residual), branch: self.branch.map(select) }
    }

    pub(crate) fn add_and_norm(self, ops: &dyn Ops, norm: Norm) -> Normed {
        match self.branch {
            Some(branch) => {
                let (states, normed) = ops.add_rms_norm(branch, &self.residual, norm);
                Normed { states, normed }
            }
            None => {
                let normed = ops.rms_norm(&self.residual, norm);
                Normed { states: self.residual, normed }
            }
        }
    }
}

impl Block<'_> {
    /// A forward pass that saves nothing. `attend` maps queries `[T, H, D]` and the same tokens'
    /// keys and values to attention's output, `[T, H, D]`.
    pub(crate) fn infer(
        &self,
        hidden: Hidden,
        attend: impl FnOnce(&Tensor, KeysValues) -> Tensor,
    ) -> Hidden {
        if let Some(lora) = self.lora_for_decoding(&hidden) {
            return self.decode(hidden, lora, attend);
        }

        let Normed { states: input, normed } = hidden.add_and_norm(self.ops, self.input_norm());
        let (queries, own) = self.split_and_rotate(&self.project(QKV, &normed).out);
        let (middle, normed_middle) = self.after_attention(&input, &attend(&queries, own));

        let gated = self.ops.swiglu(&self.project(GATE_UP, &normed_middle).out);
        Hidden { residual: middle.out, branch: Some(self.project(DOWN, &gated).out) }
    }

    /// Each group's LoRA matrices, if [`Block::decode`] can run on `hidden`. That needs few rows,
    /// and an adapter on every group.
    fn lora_for_decoding(&self, hidden: &Hidden) -> Option<[LoraMatrices<'_>; 4]> {
        let can_decode = uses_decoding_kernels(self.ops, &hidden.residual)
            && self.layer.linear.iter().all(Linear::can_accumulate);
        let updates = self.lora.filter(|_| can_decode)?;
        updates.iter().filter_map(LowRank::matrices).collect::<Vec<_>>().try_into().ok()
    }

    /// [`Block::infer`] in fewer kernel launches, for a few rows, whose small kernels take little
    /// longer than their launches. The operation that makes a matmul's input also makes LoRA's term.
    fn decode(
        &self,
        hidden: Hidden,
        lora: [LoraMatrices; 4],
        attend: impl FnOnce(&Tensor, KeysValues) -> Tensor,
    ) -> Hidden {
        let ops = self.ops;
        let project = |group: usize, WithLora { x, term }| {
            self.with_bias(group, self.layer.linear[group].forward_onto(ops, &x, Some(term)))
        };

        let (input, normed) = if let Some(branch) = hidden.branch {
            ops.add_rms_norm_with_lora(branch, &hidden.residual, self.input_norm(), lora[QKV])
        } else {
            let normed = ops.rms_norm(&hidden.residual, self.input_norm());
            (hidden.residual, ops.with_lora(normed, lora[QKV]))
        };
        let [queries, keys, values] = self.split_heads(&project(QKV, normed));
        let norms = [self.query_norm(), self.key_norm()];
        let [queries, keys] = ops.rope_queries_and_keys([&queries, &keys], norms, self.angles);
        let attended = attend(&queries, KeysValues { keys, values }).flatten(1, 2);
        let branch = project(OUTPUT, ops.with_lora(attended, lora[OUTPUT]));

        let (middle, normed) =
            ops.add_rms_norm_with_lora(branch, &input, self.middle_norm(), lora[GATE_UP]);
        let gated = ops.swiglu_with_lora(&project(GATE_UP, normed), lora[DOWN]);
        Hidden { residual: middle, branch: Some(project(DOWN, gated)) }
    }

    /// A forward pass that also returns all the activations that [`Block::backward`] can use.
    pub(crate) fn forward(
        &self,
        hidden: Hidden,
        attend: &mut impl Attend,
    ) -> (Hidden, Activations) {
        let Normed { states: input, normed } = hidden.add_and_norm(self.ops, self.input_norm());
        let (attention, mut matmuls) = self.forward_to_gate_up(&input, normed, None, attend);

        let down = self.project(DOWN, &self.ops.swiglu(&matmuls.gate_up.out));
        matmuls.down_low = down.low;

        let output =
            Hidden { residual: matmuls.middle.out.shallow_clone(), branch: Some(down.out) };
        (output, Activations { input, attention: Some(attention), matmuls: Some(matmuls) })
    }

    /// Maps the gradient of the block's output to the gradient of its input, `[T, hidden]` each.
    /// The adapter's gradient is added to `lora_gradients`, which has a flat tensor for each group
    /// of projections.
    pub(crate) fn backward(
        &self,
        Activations { input, attention, matmuls }: Activations,
        grad_out: &Tensor,
        lora_gradients: &[Tensor],
        attend: &mut impl Attend,
    ) -> Tensor {
        let ops = self.ops;
        let input_norm = self.input_norm();
        let middle_norm = self.middle_norm();

        let (attention, matmuls) = match (attention, matmuls) {
            (Some(attention), Some(matmuls)) => (attention, matmuls),
            (saved_attention, _) => {
                let normed = ops.rms_norm(&input, input_norm);
                self.forward_to_gate_up(&input, normed, saved_attention, attend)
            }
        };
        let Matmuls { qkv, middle, gate_up, down_low } = matmuls;

        // Goes back through a group of projections, and returns the gradient of its input `x`.
        let back_through = |group: usize, x: Tensor, low: Option<Tensor>, grad_out: &Tensor| {
            let grad = self.project_backward(group, grad_out);
            self.add_lora_gradient(group, lora_gradients, x, low, grad_out, grad.low);
            grad.input
        };

        // The MLP. This scope and the next each free their tensors before more are made.
        let grad_middle = {
            // The input of `down_proj` was not saved. SwiGLU's backward pass gives it again.
            let grad = self.project_backward(DOWN, grad_out);
            let (grad_gate_up, gated) = ops.swiglu_backward(gate_up.out, grad.input);
            self.add_lora_gradient(DOWN, lora_gradients, gated, down_low, grad_out, grad.low);

            let normed = ops.rms_norm(&middle.out, middle_norm);
            let grad_normed = back_through(GATE_UP, normed, gate_up.low, &grad_gate_up);
            ops.rms_norm_backward(&middle.out, middle_norm, &grad_normed, Some(grad_out))
        };

        // `o_proj`, attention and RoPE.
        let grad_qkv = {
            let attended = attention.output.flatten(1, 2); // [T, H * D]
            let grad_attended =
                back_through(OUTPUT, attended, middle.low, &grad_middle).view_as(&attention.output);

            let (queries, own) = self.split_and_rotate(&qkv.out);
            let (grad_queries, grad_own) =
                attend.backward(&queries, &own, &attention, &grad_attended);
            self.split_and_rotate_backward(qkv.out, grad_queries, grad_own)
        };

        let grad_normed = back_through(QKV, ops.rms_norm(&input, input_norm), qkv.low, &grad_qkv);
        ops.rms_norm_backward(&input, input_norm, &grad_normed, Some(&grad_middle))
    }

    /// The forward pass from the normed input up to and including `gate_up`. Attention runs unless
    /// its output is given as `saved_attention`.
    fn forward_to_gate_up(
        &self,
        input: &Tensor,
        normed: Tensor,
        saved_attention: Option<Attention>,
        attend: &mut impl Attend,
    ) -> (Attention, Matmuls) {
        let qkv = self.project(QKV, &normed);
        drop(normed);

        let attention = saved_attention.unwrap_or_else(|| {
            let (queries, own) = self.split_and_rotate(&qkv.out);
            attend.forward(&queries, &own)
        });

        let (middle, normed_middle) = self.after_attention(input, &attention.output);
        let gate_up = self.project(GATE_UP, &normed_middle);
        (attention, Matmuls { qkv, middle, gate_up, down_low: None })
    }

    /// Applies `o_proj` to `attended`, `[T, H, D]`, and adds the block's input. Returns those
    /// middle states, and their norm, which is the MLP's input.
    fn after_attention(&self, input: &Tensor, attended: &Tensor) -> (Projected, Tensor) {
        let Projected { out, low } = self.project(OUTPUT, &attended.flatten(1, 2));
        let (middle, normed) = self.ops.add_rms_norm(out, input, self.middle_norm());
        (Projected { out: middle, low }, normed)
    }

    /// Splits `qkv` into queries, keys and values, and applies RoPE to the queries and keys. The
    /// values stay a view of `qkv`.
    fn split_and_rotate(&self, qkv: &Tensor) -> (Tensor, KeysValues) {
        let [queries, keys, values] = self.split_heads(qkv);
        let keys = self.ops.rope(&keys, self.key_norm(), self.angles);
        let queries = self.ops.rope(&queries, self.query_norm(), self.angles);
        (queries, KeysValues { keys, values })
    }

    /// The backward pass of [`Block::split_and_rotate`]. It overwrites `qkv` with its gradient.
    fn split_and_rotate_backward(
        &self,
        qkv: Tensor,
        grad_queries: Tensor,
        grad_own: KeysValues,
    ) -> Tensor {
        let [mut queries, mut keys, mut values] = self.split_heads(&qkv);
        self.ops.rope_backward(&mut queries, self.query_norm(), self.angles, &grad_queries);
        self.ops.rope_backward(&mut keys, self.key_norm(), self.angles, &grad_own.keys);
        values.copy_(&grad_own.values);
        qkv
    }

    /// Views of `qkv`: the queries `[T, H, D]`, the keys `[T, G, D]` and the values `[T, G, D]`.
    fn split_heads(&self, qkv: &Tensor) -> [Tensor; 3] {
        let [heads, kv_heads, head_dim] = self.config.heads();
        let by_head = qkv.view([-1, heads + 2 * kv_heads, head_dim]);
        let parts = by_head.split_with_sizes([heads, kv_heads, kv_heads], 1);
        parts.try_into().expect("there are three sizes")
    }

    /// Applies a group of projections, with its LoRA update and its bias, to `x`: `[T, inputs]`.
    fn project(&self, group: usize, x: &Tensor) -> Projected {
        let linear = &self.layer.linear[group];
        let Projected { out, low } = match self.lora {
            Some(lora) => {
                let low = lora[group].project(x);
                let term = LoraTerm { left: &low, right: &lora[group].up.tr() };
                Projected { out: linear.forward(self.ops, x, Some(term)), low: Some(low) }
            }
            None => Projected { out: linear.forward(self.ops, x, None), low: None },
        };
        Projected { out: self.with_bias(group, out), low }
    }

    /// Adds the group's bias, if it has one, to its result `out`.
    fn with_bias(&self, group: usize, mut out: Tensor) -> Tensor {
        if group == QKV
            && let Some(bias) = &self.layer.qkv_bias
        {
            out += bias;
        }
        out
    }

    /// The backward pass of [`Block::project`], without the gradient of the adapter itself.
    fn project_backward(&self, group: usize, grad_out: &Tensor) -> ProjectionGradients {
        let lora = self.trained_lora(group);
        let low = lora.project_gradient(grad_out);
        let term = LoraTerm { left: &low, right: &lora.down };
        let input = self.layer.linear[group].backward(self.ops, grad_out, Some(term));
        ProjectionGradients { input, low }
    }

    /// Adds the gradient of a group's `A`s and `B`s, and frees the tensors that it takes by value.
    /// `x` is the group's input. `low` is recomputed from `x` if it was not saved.
    fn add_lora_gradient(
        &self,
        group: usize,
        lora_gradients: &[Tensor],
        x: Tensor,
        low: Option<Tensor>,
        grad_out: &Tensor,
        grad_low: Tensor,
    ) {
        let lora = self.trained_lora(group);
        let low = low.unwrap_or_else(|| lora.project(&x));
        lora.add_gradient(&lora_gradients[group], &x, &low, grad_out, &grad_low);
    }

    fn trained_lora(&self, group: usize) -> &LowRank {
        &self.lora.expect("only an adapter has a gradient")[group]
    }

    fn input_norm(&self) -> Norm<'_> {
        self.norm(&self.layer.input_layernorm)
    }

    fn middle_norm(&self) -> Norm<'_> {
        self.norm(&self.layer.post_attention_layernorm)
    }

    fn query_norm(&self) -> Option<Norm<'_>> {
        self.layer.q_norm.as_ref().map(|weight| self.norm(weight))
    }

    fn key_norm(&self) -> Option<Norm<'_>> {
        self.layer.k_norm.as_ref().map(|weight| self.norm(weight))
    }

    fn norm<'w>(&self, weight: &'w Tensor) -> Norm<'w> {
        Norm { weight, eps: self.config.rms_norm_eps }
    }
}
