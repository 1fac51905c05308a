//! The [`Ops`] trait, and the types of its arguments and results.

use std::fmt::Debug;
use std::panic::RefUnwindSafe;

use anyhow::Result;
use tch::Tensor;

use crate::angles::Angles;
use crate::attention::{Attention, KeysValues, Sequences};
use crate::fp8::Fp8;
use crate::kv_cache::{CacheShape, KvCache};
use crate::nf4::Nf4;

/// The most rows for which the decoding kernels are used. With more rows, a product is bound by
/// arithmetic, at which cuBLAS is better.
pub const MOST_DECODING_ROWS: i64 = 256;

/// The operations of a decoder, and their backward passes. Autograd is not involved.
///
/// Tensors are in the model's dtype unless a method says otherwise. A method may overwrite a tensor
/// that it takes by value. A failure panics, as in tch.
///
/// The methods with a default body are for decoding. Each stands for several other operations,
/// which an implementation may fuse. The default body is the plain twin.
pub trait Ops: Debug + Send + Sync + RefUnwindSafe {
    /// Whether the operations between matrix products allocate no temporaries. Memory estimates
    /// depend on this.
    fn is_fused(&self) -> bool;

    /// Whether the methods for decoding have kernels of their own, and are therefore worth calling
    /// for up to [`MOST_DECODING_ROWS`] rows.
    fn has_decoding_kernels(&self) -> bool {
        false
    }

    /// RMSNorm over the last dimension of `[T, width]`.
    fn rms_norm(&self, x: &Tensor, norm: Norm) -> Tensor;

    /// Returns `x + residual`, and the RMSNorm of that sum.
    fn add_rms_norm(&self, x: Tensor, residual: &Tensor, norm: Norm) -> (Tensor, Tensor);

    /// The gradient of the norm's input `x`. `grad_residual`, the gradient that reaches `x` through
    /// the residual connection, is added to the result.
    fn rms_norm_backward(
        &self,
        x: &Tensor,
        norm: Norm,
        grad_out: &Tensor,
        grad_residual: Option<&Tensor>,
    ) -> Tensor;

    /// The rotary embedding of `[T, heads, D]`. If `norm` is given, each head is normalised first.
    /// `x` may be a view of some of the heads of a wider tensor.
    fn rope(&self, x: &Tensor, norm: Option<Norm>, angles: &Angles) -> Tensor;

    /// The backward pass of [`Ops::rope`]. Overwrites the input `x` with its gradient.
    fn rope_backward(&self, x: &mut Tensor, norm: Option<Norm>, angles: &Angles, grad_out: &Tensor);

    /// `silu(gate) * up`, from `[T, 2 * inner]` to `[T, inner]`.
    fn swiglu(&self, gate_up: &Tensor) -> Tensor;

    /// Returns the gradient of `gate_up`, and the recomputed result of [`Ops::swiglu`], which the
    /// caller therefore need not keep from the forward pass.
    fn swiglu_backward(&self, gate_up: Tensor, grad_out: Tensor) -> (Tensor, Tensor);

    /// Causal attention over packed sequences, which may share a prefix.
    fn attention(&self, sequences: Sequences) -> Attention;

    /// Returns the gradients of the queries, and of the sequences' own keys and values. The
    /// gradients of the prefix's keys and values are added to `grad_prefix`, which is fp32.
    fn attention_backward(
        &self,
        sequences: Sequences,
        forward: &Attention,
        grad_out: &Tensor,
        grad_prefix: Option<&mut KeysValues>,
    ) -> (Tensor, KeysValues);

    /// The log-probability of each row's target, `[N]`, under `[N, vocabulary]` logits. The logits
    /// may be overwritten in any case, and hold their own gradient if `softmax.gradient` is set.
    fn logprobs(&self, logits: &mut Tensor, targets: &Tensor, softmax: Softmax) -> Logprobs;

    /// `x @ matrix.T`, plus `onto` if it is given.
    fn linear(&self, x: &Tensor, matrix: &Tensor, onto: Option<Tensor>) -> Tensor;

    /// Dequantises an NF4 matrix to the model's dtype.
    fn expand_nf4(&self, matrix: &Nf4) -> Tensor;

    /// `x @ matrix.T`, with each row of `x` rounded to FP8.
    fn fp8_linear(&self, x: &Tensor, matrix: &Fp8) -> Tensor;

    /// `grad_out @ matrix`, with each row of `grad_out` rounded to FP8.
    fn fp8_linear_backward(&self, grad_out: &Tensor, matrix: &Fp8) -> Tensor;

    /// One AdamW step, in place. `means` holds the running means of the gradient and of its square
    /// (the first and second moments). All four tensors are flat and fp32.
    fn adamw(&self, values: &Tensor, gradient: &Tensor, means: [&Tensor; 2], step: AdamWStep);

    /// Samples one token from each row of `[N, vocabulary]` logits, and returns its id and
    /// log-probability. The token is the one at which the cumulative probability passes the row's
    /// `uniform` number. A temperature of 0 takes the likeliest token.
    fn sample(&self, logits: &Tensor, temperature: f64, uniform: &[f32]) -> Vec<(u32, f32)>;

    /// Copies a matrix into a layout that multiplies a few rows faster, as decoding needs. Returns
    /// `None` if the implementation has no such layout.
    fn pack_matrix(&self, matrix: &Tensor) -> Option<Box<dyn PackedMatrix>>;

    /// Allocates a paged KV cache for the sampler.
    fn kv_cache(&self, shape: CacheShape) -> Result<Box<dyn KvCache>>;

    /// [`Ops::rope`] of the queries and of the keys, each with its own norm.
    fn rope_queries_and_keys(
        &self,
        heads: [&Tensor; 2],
        norms: [Option<Norm>; 2],
        angles: &Angles,
    ) -> [Tensor; 2] {
        [0, 1].map(|index| self.rope(heads[index], norms[index], angles))
    }

    /// [`Ops::linear`] with an NF4 matrix, which must have [`Nf4::has_whole_blocks`].
    fn nf4_linear(&self, x: &Tensor, matrix: &Nf4, onto: Option<Tensor>) -> Tensor {
        self.linear(x, &self.expand_nf4(matrix), onto)
    }

    /// `x`, with LoRA's term for `x`.
    fn with_lora(&self, x: Tensor, lora: LoraMatrices) -> WithLora {
        let term = x.mm(&lora.down.tr()).mm(&lora.up.tr());
        WithLora { x, term }
    }

    /// [`Ops::add_rms_norm`], with LoRA's term for the norm.
    fn add_rms_norm_with_lora(
        &self,
        x: Tensor,
        residual: &Tensor,
        norm: Norm,
        lora: LoraMatrices,
    ) -> (Tensor, WithLora) {
        let (sum, normed) = self.add_rms_norm(x, residual, norm);
        (sum, self.with_lora(normed, lora))
    }

    /// [`Ops::swiglu`], with LoRA's term for its result.
    fn swiglu_with_lora(&self, gate_up: &Tensor, lora: LoraMatrices) -> WithLora {
        self.with_lora(self.swiglu(gate_up), lora)
    }
}

/// The LoRA update of one linear layer. The rank is at least 1.
#[derive(Clone, Copy)]
pub struct LoraMatrices<'a> {
    /// `[rank, inputs]`
    pub down: &'a Tensor,
    /// `[outputs, rank]`
    pub up: &'a Tensor,
}

/// The input of a linear layer, and what LoRA adds to the layer's output.
pub struct WithLora {
    /// `[T, inputs]`
    pub x: Tensor,
    /// `x @ down.T @ up.T`: `[T, outputs]`.
    pub term: Tensor,
}

/// A weight matrix from [`Ops::pack_matrix`].
pub trait PackedMatrix: Send {
    /// `x @ matrix.T`, plus `onto` if it is given.
    fn apply(&self, x: &Tensor, onto: Option<Tensor>) -> Tensor;
}

/// The parameters of an RMSNorm.
#[derive(Clone, Copy)]
pub struct Norm<'a> {
    pub weight: &'a Tensor,
    pub eps: f64,
}

/// The options of [`Ops::logprobs`].
#[derive(Clone, Copy, Default)]
pub struct Softmax<'a> {
    /// Logits first become `cap * tanh(logit / cap)`.
    pub soft_cap: Option<f64>,
    /// Also return each row's entropy.
    pub entropy: bool,
    /// Overwrite the logits with the gradient of the log-probabilities.
    pub gradient: bool,
    /// fp32 `[N, 2]`. If given, each row's gradient is that of
    /// `weights[0] * log-probability + weights[1] * entropy`.
    pub weights: Option<&'a Tensor>,
}

/// The result of [`Ops::logprobs`]. Both tensors are fp32 `[N]`.
pub struct Logprobs {
    pub logprobs: Tensor,
    pub entropy: Option<Tensor>,
}

/// The scalars of AdamW's step number `t`, in the form in which the update uses them.
#[derive(Clone, Copy, Debug)]
pub struct AdamWStep {
    /// The factor by which gradient clipping scales the gradient.
    pub clip: f64,
    /// `1 - beta1`
    pub mean_rate: f64,
    /// `1 - beta2`
    pub square_rate: f64,
    /// `1 - beta2^t`
    pub square_correction: f64,
    pub eps: f64,
    /// `1 - learning_rate * weight_decay`
    pub decay: f64,
    /// `learning_rate / (1 - beta1^t)`
    pub step_size: f64,
}
