//! [`Ops`] written with libtorch's own operators. These are the plain twins: the reference that
//! every fused operation is compared with.

use anyhow::Result;
use tch::{Kind, Tensor};

use crate::angles::Angles;
use crate::attention::{Attention, AttentionBackend, KeysValues, Sequences};
use crate::fp8::Fp8;
use crate::kv_cache::{CacheShape, KvCache, PlainCache};
use crate::nf4::Nf4;
use crate::ops::{AdamWStep, Logprobs, Norm, Ops, PackedMatrix, Softmax};
use crate::upload::upload;

/// AdamW works through chunks of this length, so that no temporary is as large as the adapter.
const ADAMW_CHUNK: i64 = 1 << 22;

/// [`Ops`] from libtorch's operators, with the given attention backend.
#[derive(Clone, Copy, Debug)]
pub struct Plain(pub AttentionBackend);

impl Ops for Plain {
    fn is_fused(&self) -> bool {
        false
    }

    fn rms_norm(&self, x: &Tensor, Norm { weight, eps }: Norm) -> Tensor {
        x.rms_norm(weight.size(), Some(weight), eps)
    }

    fn add_rms_norm(&self, mut x: Tensor, residual: &Tensor, norm: Norm) -> (Tensor, Tensor) {
        let normed = self.rms_norm(&x.g_add_(residual), norm);
        (x, normed)
    }

    fn rms_norm_backward(
        &self,
        x: &Tensor,
        Norm { weight, eps }: Norm,
        grad_out: &Tensor,
        grad_residual: Option<&Tensor>,
    ) -> Tensor {
        let row_mean = |x: Tensor| x.mean_dim(-1, true, None);
        let kind = x.kind();
        let x = x.to_kind(Kind::Float);

        // With g = grad_out * weight, the gradient is (g - x * mean(g * x) / rms^2) / rms.
        let inverse_rms = (row_mean(x.square()) + eps).rsqrt(); // [.., 1]
        let mut grad = grad_out * weight.to_kind(Kind::Float);
        let x_coefficient = row_mean(&grad * &x) * -inverse_rms.square(); // [.., 1]
        let _ = grad.addcmul_(&x, &x_coefficient).g_mul_(&inverse_rms);

        if let Some(grad_residual) = grad_residual {
            grad += grad_residual;
        }
        grad.to_kind(kind)
    }

    fn rope(&self, x: &Tensor, norm: Option<Norm>, angles: &Angles) -> Tensor {
        let normed = norm.map(|norm| self.rms_norm(x, norm));
        let tables = angles.tables();
        rotate(normed.as_ref().unwrap_or(x), &tables.cos, &tables.sin)
    }

    fn rope_backward(
        &self,
        x: &mut Tensor,
        norm: Option<Norm>,
        angles: &Angles,
        grad_out: &Tensor,
    ) {
        let tables = angles.tables();
        let mut grad = rotate(grad_out, &tables.cos, &tables.sin_backward);
        if let Some(norm) = norm {
            grad = self.rms_norm_backward(x, norm, &grad, None);
        }
        x.copy_(&grad);
    }

    fn swiglu(&self, gate_up: &Tensor) -> Tensor {
        let halves = gate_up.chunk(2, 1);
        let gate = &halves[0];
        let up = &halves[1];
        gate.silu().g_mul_(up)
    }

    fn swiglu_backward(&self, gate_up: Tensor, grad_out: Tensor) -> (Tensor, Tensor) {
        let halves = gate_up.chunk(2, 1);
        let gate = &halves[0];
        let up = &halves[1];
        let activated = gate.silu();

        // Each half of `gate_up` is overwritten with its gradient once it has been read.
        let _ = gate.silu_backward_grad_input(gate, &(&grad_out * up));
        let out = &activated * up;
        let _ = activated.mul_out(up, &grad_out);
        (gate_up, out)
    }

    fn attention(&self, sequences: Sequences) -> Attention {
        self.0.forward(sequences)
    }

    fn attention_backward(
        &self,
        sequences: Sequences,
        forward: &Attention,
        grad_out: &Tensor,
        grad_prefix: Option<&mut KeysValues>,
    ) -> (Tensor, KeysValues) {
        self.0.backward(sequences, forward, grad_out, grad_prefix)
    }

    fn logprobs(&self, logits: &mut Tensor, targets: &Tensor, softmax: Softmax) -> Logprobs {
        let Softmax { soft_cap, entropy, gradient, weights } = softmax;

        let tanh = soft_cap.map(|cap| (logits.to_kind(Kind::Float) / cap).tanh());
        let capped = tanh.as_ref().zip(soft_cap).map(|(tanh, cap)| tanh * cap);
        // [N, vocabulary]
        let mut log_p = capped.as_ref().unwrap_or(logits).log_softmax(-1, Kind::Float);

        let targets = targets.unsqueeze(1); // [N, 1]
        let logprobs = log_p.gather(1, &targets, false).squeeze_dim(1); // [N]
        let needs_entropy = entropy || weights.is_some();
        // [N, 1]
        let entropies =
            needs_entropy.then(|| -(log_p.exp() * &log_p).sum_dim_intlist(1, true, None));

        if gradient {
            // The entropy's gradient is -p * (log p + entropy).
            let entropy_grad = weights.zip(entropies.as_ref()).map(|(weights, entropies)| {
                log_p.exp() * (&log_p + entropies) * -weights.narrow(1, 1, 1)
            });
            // The log-probability's gradient is one_hot(target) - p. It overwrites `log_p`.
            let mut grad = log_p.exp_().neg_().scatter_value_reduce_(1, &targets, 1.0, "add");
            if let Some((weights, entropy_grad)) = weights.zip(entropy_grad) {
                grad = grad * weights.narrow(1, 0, 1) + entropy_grad;
            }
            if let Some(tanh) = tanh {
                grad *= 1.0 - tanh.square();
            }
            logits.copy_(&grad);
        }

        let requested_entropies = entropies.filter(|_| entropy);
        Logprobs { logprobs, entropy: requested_entropies.map(|column| column.squeeze_dim(1)) }
    }

    fn linear(&self, x: &Tensor, matrix: &Tensor, onto: Option<Tensor>) -> Tensor {
        match onto {
            Some(mut onto) => onto.addmm_(x, &matrix.tr()),
            None => x.mm(&matrix.tr()),
        }
    }

    fn expand_nf4(&self, matrix: &Nf4) -> Tensor {
        matrix.expand()
    }

    fn fp8_linear(&self, x: &Tensor, matrix: &Fp8) -> Tensor {
        // This emulates an FP8 product: both factors are rounded to FP8, and multiplied in `kind`.
        let kind = x.kind();
        let quantized = Fp8::quantize(x);
        let product = quantized.values.to_kind(kind).mm(&matrix.values.to_kind(kind).tr());
        (product * quantized.scales * matrix.scales.tr()).to_kind(kind)
    }

    fn fp8_linear_backward(&self, grad_out: &Tensor, matrix: &Fp8) -> Tensor {
        let kind = grad_out.kind();
        // The product sums over the matrix's rows, so the row scales are applied first.
        let quantized = Fp8::quantize(&(grad_out * matrix.scales.tr()));
        (quantized.values.to_kind(kind).mm(&matrix.values.to_kind(kind)) * quantized.scales)
            .to_kind(kind)
    }

    fn adamw(&self, values: &Tensor, gradient: &Tensor, means: [&Tensor; 2], step: AdamWStep) {
        let value_chunks = values.split(ADAMW_CHUNK, 0);
        let gradient_chunks = gradient.split(ADAMW_CHUNK, 0);
        let mean_chunks = means[0].split(ADAMW_CHUNK, 0);
        let square_chunks = means[1].split(ADAMW_CHUNK, 0);

        let chunks =
            value_chunks.into_iter().zip(gradient_chunks).zip(mean_chunks).zip(square_chunks);
        for (((mut values, gradient), mut mean), mut square) in chunks {
            let gradient = gradient * step.clip;
            let _ = mean.lerp_(&gradient, step.mean_rate);
            let _ = square.lerp_(&gradient.square(), step.square_rate);

            let deviation = (square / step.square_correction).sqrt() + step.eps;
            values *= step.decay;
            values -= mean / deviation * step.step_size;
        }
    }

    fn sample(&self, logits: &Tensor, temperature: f64, uniform: &[f32]) -> Vec<(u32, f32)> {
        let greedy = temperature == 0.0;
        let divisor = if greedy { 1.0 } else { temperature };
        let logprobs = (logits.to_kind(Kind::Float) / divisor).log_softmax(-1, None);
        let ids = if greedy { logprobs.argmax(-1, true) } else { invert_cdf(&logprobs, uniform) };

        let pairs = Tensor::cat(&[ids.to_kind(Kind::Float), logprobs.gather(1, &ids, false)], 1);
        download_draws(&pairs)
    }

    fn pack_matrix(&self, _: &Tensor) -> Option<Box<dyn PackedMatrix>> {
        None
    }

    fn kv_cache(&self, shape: CacheShape) -> Result<Box<dyn KvCache>> {
        Ok(Box::new(PlainCache::new(shape)?))
    }
}

/// Fetches ids and log-probabilities in one transfer, from fp32 `[N, 2]`. fp32 holds ids below 2^24
/// exactly.
pub(crate) fn download_draws(pairs: &Tensor) -> Vec<(u32, f32)> {
    let on_host = Vec::<f32>::try_from(pairs.view(-1)).expect("the tensor is flat and fp32");
    on_host.chunks(2).map(|pair| (pair[0] as u32, pair[1])).collect()
}

/// `x * cos + swap_halves(x) * signed_sin`, for `x` of `[T, heads, D]` and tables of `[T, 1, D]`.
fn rotate(x: &Tensor, cos: &Tensor, signed_sin: &Tensor) -> Tensor {
    let halves = x.chunk(2, -1);
    (x * cos).addcmul_(&Tensor::cat(&[&halves[1], &halves[0]], -1), signed_sin)
}

/// For each row of `[N, vocabulary]`, the id at which the cumulative probability passes the row's
/// `uniform` number. The result is `[N, 1]`.
fn invert_cdf(logprobs: &Tensor, uniform: &[f32]) -> Tensor {
    let cumulative = logprobs.exp().cumsum(-1, Kind::Float);
    let last_id = cumulative.size()[1] - 1;
    let uniform = upload(&Tensor::from_slice(uniform), logprobs.device());

    // Rounding leaves a row's total slightly off 1, so the numbers are scaled to the total.
    let points = uniform.unsqueeze(1) * cumulative.narrow(1, last_id, 1);
    points.searchsorted(&cumulative, false, true, "right", None::<Tensor>).clamp_max(last_id)
}
