//! An [`Ops`] that runs fused operations, but falls back to the plain twin of each operation that
//! failed its trial at start-up.

use anyhow::Result;
use tch::Tensor;

use crate::angles::Angles;
use crate::attention::{Attention, AttentionBackend, KeysValues, Sequences};
use crate::fp8::Fp8;
use crate::kv_cache::{CacheShape, KvCache};
use crate::nf4::Nf4;
use crate::ops::{AdamWStep, Logprobs, LoraMatrices, Norm, Ops, PackedMatrix, Softmax, WithLora};
use crate::plain::Plain;
use crate::trials::Operation;

/// The reference implementation: fused operations are compared with it, and fall back to it.
pub(crate) const TWIN: Plain = Plain(AttentionBackend::Unfused);

#[derive(Debug)]
pub(crate) struct WithFallbacks {
    pub(crate) fused: Box<dyn Ops>,
    /// The operations that run on [`TWIN`] instead of `fused`.
    pub(crate) replaced: Vec<Operation>,
}

/// For each line `Operation: method(arguments) -> Result;`, writes a method that calls [`TWIN`] if
/// the operation is replaced, and the fused implementation otherwise.
macro_rules! route {
    ($($operation:ident: $method:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        fn $method(&self, $($argument: $type),*) -> $result {
            let is_replaced = self.replaced.contains(&Operation::$operation);
            let ops: &dyn Ops = if is_replaced { &TWIN } else { &*self.fused };
            ops.$method($($argument),*)
        }
    )*};
}

impl Ops for WithFallbacks {
    fn is_fused(&self) -> bool {
        self.replaced.is_empty() && self.fused.is_fused()
    }

    fn has_decoding_kernels(&self) -> bool {
        self.fused.has_decoding_kernels()
    }

    route! {
        RmsNorm: rms_norm(x: &Tensor, norm: Norm) -> Tensor;
        RmsNorm: add_rms_norm(x: Tensor, residual: &Tensor, norm: Norm) -> (Tensor, Tensor);
        RmsNorm: rms_norm_backward(
            x: &Tensor, norm: Norm, grad_out: &Tensor, grad_residual: Option<&Tensor>
        ) -> Tensor;
        Rope: rope(x: &Tensor, norm: Option<Norm>, angles: &Angles) -> Tensor;
        Rope: rope_backward(
            x: &mut Tensor, norm: Option<Norm>, angles: &Angles, grad_out: &Tensor
        ) -> ();
        SwiGlu: swiglu(gate_up: &Tensor) -> Tensor;
        SwiGlu: swiglu_backward(gate_up: Tensor, grad_out: Tensor) -> (Tensor, Tensor);
        Attention: attention(sequences: Sequences) -> Attention;
        Attention: attention_backward(
            sequences: Sequences, forward: &Attention, grad_out: &Tensor,
            grad_prefix: Option<&mut KeysValues>
        ) -> (Tensor, KeysValues);
        Logprobs: logprobs(logits: &mut Tensor, targets: &Tensor, softmax: Softmax) -> Logprobs;
        Linear: linear(x: &Tensor, matrix: &Tensor, onto: Option<Tensor>) -> Tensor;
        Linear: pack_matrix(matrix: &Tensor) -> Option<Box<dyn PackedMatrix>>;
        Nf4: expand_nf4(matrix: &Nf4) -> Tensor;
        Fp8: fp8_linear(x: &Tensor, matrix: &Fp8) -> Tensor;
        Fp8: fp8_linear_backward(grad_out: &Tensor, matrix: &Fp8) -> Tensor;
        AdamW: adamw(
            values: &Tensor, gradient: &Tensor, means: [&Tensor; 2], step: AdamWStep
        ) -> ();
        Sample: sample(logits: &Tensor, temperature: f64, uniform: &[f32]) -> Vec<(u32, f32)>;
        KvCache: kv_cache(shape: CacheShape) -> Result<Box<dyn KvCache>>;
        Rope: rope_queries_and_keys(
            heads: [&Tensor; 2], norms: [Option<Norm>; 2], angles: &Angles
        ) -> [Tensor; 2];
        Nf4Product: nf4_linear(x: &Tensor, matrix: &Nf4, onto: Option<Tensor>) -> Tensor;
        Lora: with_lora(x: Tensor, lora: LoraMatrices) -> WithLora;
        Lora: add_rms_norm_with_lora(
            x: Tensor, residual: &Tensor, norm: Norm, lora: LoraMatrices
        ) -> (Tensor, WithLora);
        Lora: swiglu_with_lora(gate_up: &Tensor, lora: LoraMatrices) -> WithLora;
    }
}
