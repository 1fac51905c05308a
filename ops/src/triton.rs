//! [`Ops`] for GPUs. `python/arc_train/kernels` registers Triton kernels as torch operators named
//! `arc_train::*`, and this file calls them by name through libtorch's dispatcher.

use anyhow::Result;
use tch::Tensor;

use crate::angles::Angles;
use crate::attention::{Attention, KeysValues, Sequences};
use crate::fp8::Fp8;
use crate::kv_cache::{CacheShape, KvCache, TritonCache};
use crate::libtorch::{Argument, call};
use crate::nf4::Nf4;
use crate::ops::{AdamWStep, Logprobs, LoraMatrices, Norm, Ops, PackedMatrix, Softmax, WithLora};
use crate::plain::{Plain, download_draws};
use crate::upload::upload;

/// [`Ops`] from Triton kernels, which Python must have loaded. Dense matrix products and
/// training's attention are delegated to the [`Plain`] inside.
#[derive(Clone, Copy, Debug)]
pub struct Triton(pub Plain);

impl Ops for Triton {
    fn is_fused(&self) -> bool {
        true
    }

    fn has_decoding_kernels(&self) -> bool {
        true
    }

    fn rms_norm(&self, x: &Tensor, Norm { weight, eps }: Norm) -> Tensor {
        let [out] = call!(c"arc_train::rms_norm", x, weight, eps);
        out
    }

    fn add_rms_norm(&self, x: Tensor, residual: &Tensor, norm: Norm) -> (Tensor, Tensor) {
        let [sum, out] = call!(c"arc_train::add_rms_norm", &x, residual, norm.weight, norm.eps);
        (sum, out)
    }

    fn rms_norm_backward(
        &self,
        x: &Tensor,
        Norm { weight, eps }: Norm,
        grad_out: &Tensor,
        grad_residual: Option<&Tensor>,
    ) -> Tensor {
        let [grad] =
            call!(c"arc_train::rms_norm_backward", x, weight, eps, grad_out, grad_residual);
        grad
    }

    fn rope(&self, x: &Tensor, norm: Option<Norm>, angles: &Angles) -> Tensor {
        let (weight, eps) = norm_arguments(norm);
        let [out] = call!(c"arc_train::rope", x, weight, eps, &angles.cos, &angles.sin);
        out
    }

    fn rope_backward(
        &self,
        x: &mut Tensor,
        norm: Option<Norm>,
        angles: &Angles,
        grad_out: &Tensor,
    ) {
        let (weight, eps) = norm_arguments(norm);
        let Angles { cos, sin, .. } = angles;
        let [] = call!(c"arc_train::rope_backward", &*x, weight, eps, cos, sin, grad_out);
    }

    fn swiglu(&self, gate_up: &Tensor) -> Tensor {
        let [out] = call!(c"arc_train::swiglu", gate_up);
        out
    }

    fn swiglu_backward(&self, gate_up: Tensor, grad_out: Tensor) -> (Tensor, Tensor) {
        // The kernel overwrites `gate_up` with its gradient, and `grad_out` with the forward
        // result.
        let [] = call!(c"arc_train::swiglu_backward", &gate_up, &grad_out);
        (gate_up, grad_out)
    }

    fn attention(&self, sequences: Sequences) -> Attention {
        self.0.attention(sequences)
    }

    fn attention_backward(
        &self,
        sequences: Sequences,
        forward: &Attention,
        grad_out: &Tensor,
        grad_prefix: Option<&mut KeysValues>,
    ) -> (Tensor, KeysValues) {
        self.0.attention_backward(sequences, forward, grad_out, grad_prefix)
    }

    fn logprobs(&self, logits: &mut Tensor, targets: &Tensor, softmax: Softmax) -> Logprobs {
        let Softmax { soft_cap, entropy, gradient, weights } = softmax;
        let [logprobs, entropies] =
            call!(c"arc_train::logprobs", &*logits, targets, soft_cap, gradient, weights);
        Logprobs { logprobs, entropy: entropy.then_some(entropies) }
    }

    fn linear(&self, x: &Tensor, matrix: &Tensor, onto: Option<Tensor>) -> Tensor {
        self.0.linear(x, matrix, onto)
    }

    fn expand_nf4(&self, matrix: &Nf4) -> Tensor {
        let [blocks] =
            call!(c"arc_train::expand_nf4", &matrix.codes, &matrix.scales, &matrix.levels);
        blocks.view([-1, matrix.columns])
    }

    fn fp8_linear(&self, x: &Tensor, matrix: &Fp8) -> Tensor {
        scaled_mm(x, None, &matrix.values.tr(), &matrix.scales.view([1, -1]))
    }

    fn fp8_linear_backward(&self, grad_out: &Tensor, matrix: &Fp8) -> Tensor {
        // cuBLAS's FP8 product needs a column-major right factor. Transposing the matrix for each
        // use costs less than a second copy would, since that copy would displace activations.
        let [transposed] = call!(c"arc_train::transpose_fp8", &matrix.values);
        let options = (matrix.scales.kind(), matrix.scales.device());
        let ones = Tensor::ones([1, transposed.size()[0]], options);
        scaled_mm(grad_out, Some(&matrix.scales), &transposed.tr(), &ones)
    }

    fn adamw(&self, values: &Tensor, gradient: &Tensor, means: [&Tensor; 2], step: AdamWStep) {
        let [mean, square] = means;
        let AdamWStep { clip, mean_rate, square_rate, square_correction, eps, decay, step_size } =
            step;
        let [] = call! {
            c"arc_train::adamw", values, gradient, mean, square,
            clip, mean_rate, square_rate, square_correction, eps, decay, step_size
        };
    }

    fn sample(&self, logits: &Tensor, temperature: f64, uniform: &[f32]) -> Vec<(u32, f32)> {
        let [pairs] = if temperature == 0.0 {
            call!(c"arc_train::draw_tokens", logits, Argument::None, 1.0)
        } else {
            let uniform = upload(&Tensor::from_slice(uniform), logits.device());
            call!(c"arc_train::draw_tokens", logits, &uniform, temperature)
        };
        download_draws(&pairs)
    }

    fn pack_matrix(&self, matrix: &Tensor) -> Option<Box<dyn PackedMatrix>> {
        self.0.pack_matrix(matrix)
    }

    fn kv_cache(&self, shape: CacheShape) -> Result<Box<dyn KvCache>> {
        Ok(Box::new(TritonCache::new(shape)?))
    }

    fn rope_queries_and_keys(
        &self,
        [queries, keys]: [&Tensor; 2],
        norms: [Option<Norm>; 2],
        angles: &Angles,
    ) -> [Tensor; 2] {
        let [(query_weight, query_eps), (key_weight, key_eps)] = norms.map(norm_arguments);
        call! {
            c"arc_train::rope_queries_and_keys", queries, query_weight, query_eps,
            keys, key_weight, key_eps, &angles.cos, &angles.sin
        }
    }

    fn nf4_linear(&self, x: &Tensor, matrix: &Nf4, onto: Option<Tensor>) -> Tensor {
        let Nf4 { codes, scales, levels, .. } = matrix;
        let [out] = call!(c"arc_train::nf4_linear", x, codes, scales, levels, onto.as_ref());
        out
    }

    fn with_lora(&self, x: Tensor, lora: LoraMatrices) -> WithLora {
        let [term] = call!(c"arc_train::lora_term", &x, lora.down, lora.up);
        WithLora { x, term }
    }

    fn add_rms_norm_with_lora(
        &self,
        x: Tensor,
        residual: &Tensor,
        Norm { weight, eps }: Norm,
        LoraMatrices { down, up }: LoraMatrices,
    ) -> (Tensor, WithLora) {
        let [sum, normed, term] =
            call!(c"arc_train::add_rms_norm_with_lora", &x, residual, weight, eps, down, up);
        (sum, WithLora { x: normed, term })
    }

    fn swiglu_with_lora(&self, gate_up: &Tensor, lora: LoraMatrices) -> WithLora {
        let [x, term] = call!(c"arc_train::swiglu_with_lora", gate_up, lora.down, lora.up);
        WithLora { x, term }
    }
}

/// The weight and epsilon that the RoPE kernels take. Without a weight, they skip the norm.
fn norm_arguments(norm: Option<Norm<'_>>) -> (Option<&Tensor>, f64) {
    match norm {
        Some(norm) => (Some(norm.weight), norm.eps),
        None => (None, 0.0),
    }
}

/// `(x * x_column_scales) @ (right * right_column_scales)` in the dtype of `x`. `right` is already
/// FP8, and the left factor is quantised to FP8 here.
fn scaled_mm(
    x: &Tensor,
    x_column_scales: Option<&Tensor>,
    right: &Tensor,
    right_column_scales: &Tensor,
) -> Tensor {
    let [left, left_row_scales] = call!(c"arc_train::quantize_fp8", x, x_column_scales);

    let bias = Argument::None;
    let result_scale = Argument::None;
    let out_dtype = Argument::KindOf(x);
    let [out] = call!(
        c"aten::_scaled_mm",
        &left,
        right,
        &left_row_scales,
        right_column_scales,
        bias,
        result_scale,
        out_dtype
    );
    out
}
