use std::fmt::Debug;
use std::panic::RefUnwindSafe;

use anyhow::Result;
use tch::Tensor;

use crate::angles::Angles;
use crate::attention::{Attention, KeysValues, Sequences};
use crate::fp8::Fp8;
use crate::kv_cache::{CacheShape, KvCache};
use crate::nf4::Nf4;

/// The operations of a decoder. Tensors are in the model's number type unless a method says
/// otherwise, and a method may overwrite one that it takes by value. A failure panics, as in tch.
pub trait Ops: Debug + Send + Sync + RefUnwindSafe {
    /// Whether the operations between products keep no temporaries, for estimates of memory.
    fn is_fused(&self) -> bool;

    /// RMSNorm over the last dimension of `[T, width]`.
    fn rms_norm(&self, x: &Tensor, norm: Norm) -> Tensor;

    /// `x + residual`, and its RMSNorm.
    fn add_rms_norm(&self, x: Tensor, residual: &Tensor, norm: Norm) -> (Tensor, Tensor);

    /// The gradient of the norm's input, plus that which reaches the input around the norm.
    fn rms_norm_backward(
        &self,
        x: &Tensor,
        norm: Norm,
        grad_out: &Tensor,
        grad_residual: Option<&Tensor>,
    ) -> Tensor;

    /// The rotary embedding of `[T, heads, D]`, after a norm of each head if there is one. `x` may
    /// be some of the heads of a wider tensor.
    fn rope(&self, x: &Tensor, norm: Option<Norm>, angles: &Angles) -> Tensor;

    /// Overwrites `x` with its gradient.
    fn rope_backward(&self, x: &mut Tensor, norm: Option<Norm>, angles: &Angles, grad_out: &Tensor);

    /// `silu(gate) * up`, from `[T, 2 * inner]` to `[T, inner]`.
    fn swiglu(&self, gate_up: &Tensor) -> Tensor;

    /// The gradient of `gate_up`, and the forward result again, so that it need not be kept.
    fn swiglu_backward(&self, gate_up: Tensor, grad_out: Tensor) -> (Tensor, Tensor);

    fn attention(&self, sequences: Sequences) -> Attention;

    /// The gradients of the queries, and of the sequences' own keys and values. Those of the
    /// prefix's are added to `grad_prefix`, in fp32.
    fn attention_backward(
        &self,
        sequences: Sequences,
        forward: &Attention,
        grad_out: &Tensor,
        grad_prefix: Option<&mut KeysValues>,
    ) -> (Tensor, KeysValues);

    /// The log-probability of each row's target under `[N, vocabulary]` logits, which are
    /// overwritten: with their gradient, if that is asked for.
    fn logprobs(&self, logits: &mut Tensor, targets: &Tensor, softmax: Softmax) -> Logprobs;

    /// `x @ matrix.T`, added to `onto` if that is given.
    fn linear(&self, x: &Tensor, matrix: &Tensor, onto: Option<Tensor>) -> Tensor;

    fn expand_nf4(&self, matrix: &Nf4) -> Tensor;

    /// `x @ matrix.T`, with each row of `x` rounded to FP8.
    fn fp8_linear(&self, x: &Tensor, matrix: &Fp8) -> Tensor;

    /// `grad_out @ matrix`, likewise.
    fn fp8_linear_backward(&self, grad_out: &Tensor, matrix: &Fp8) -> Tensor;

    /// Updates the values and both running means in place. All four are flat and fp32.
    fn adamw(&self, values: &Tensor, gradient: &Tensor, means: [&Tensor; 2], step: AdamWStep);

    /// For each row of logits, the token at which the cumulative probability passes its `uniform`
    /// number, and that token's log-probability. A temperature of 0 takes the likeliest token.
    fn sample(&self, logits: &Tensor, temperature: f64, uniform: &[f32]) -> Vec<(u32, f32)>;

    /// A copy of a matrix that is quicker to apply to a few rows, if there is such a layout.
    fn pack_matrix(&self, matrix: &Tensor) -> Option<Box<dyn PackedMatrix>>;

    fn kv_cache(&self, shape: CacheShape) -> Result<Box<dyn KvCache>>;
}

pub trait PackedMatrix: Send {
    /// As [`Ops::linear`].
    fn apply(&self, x: &Tensor, onto: Option<Tensor>) -> Tensor;
}

#[derive(Clone, Copy)]
pub struct Norm<'a> {
    pub weight: &'a Tensor,
    pub eps: f64,
}

#[derive(Clone, Copy, Default)]
pub struct Softmax<'a> {
    /// Logits first become `cap * tanh(logit / cap)`.
    pub soft_cap: Option<f64>,
    pub entropy: bool,
    /// Overwrite the logits with the gradient of the log-probabilities.
    pub gradient: bool,
    /// fp32 `[N, 2]`. The gradient is then that of each row's log-probability and entropy, summed
    /// under these weights.
    pub weights: Option<&'a Tensor>,
}

/// fp32 `[N]` each.
pub struct Logprobs {
    pub logprobs: Tensor,
    pub entropy: Option<Tensor>,
}

/// The numbers of one AdamW step, as it applies them.
#[derive(Clone, Copy, Debug)]
pub struct AdamWStep {
    /// Scales the gradient.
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
