//! libtorch's own operators. Every fused operation is held to its twin here.

use anyhow::Result;
use tch::{Kind, Tensor};

use crate::angles::Angles;
use crate::attention::{Attention, AttentionBackend, KeysValues, Sequences};
use crate::fp8::Fp8;
use crate::kv_cache::{CacheShape, KvCache, PlainCache};
use crate::nf4::Nf4;
use crate::ops::{AdamWStep, Logprobs, Norm, Ops, PackedMatrix, Softmax};
use crate::upload::upload;

/// AdamW works through pieces of this length, so that no temporary is as large as the adapter.
const PIECE: i64 = 1 << 22;

/// [`Ops`] from libtorch's operators, with that kind of attention.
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
        let mean = |x: Tensor| x.mean_dim(-1, true, None);
        let (kind, x) = (x.kind(), x.to_kind(Kind::Float));
        let inverse_rms = (mean(x.square()) + eps).rsqrt();
        let mut grad = grad_out * weight.to_kind(Kind::Float);
        let along = mean(&grad * &x) * -inverse_rms.square();
        let _ = grad.addcmul_(&x, &along).g_mul_(&inverse_rms);
        if let Some(grad_residual) = grad_residual {
            grad += grad_residual;
        }
        grad.to_kind(kind)
    }

    fn rope(&self, x: &Tensor, norm: Option<Norm>, angles: &Angles) -> Tensor {
        let normed = norm.map(|norm| self.rms_norm(x, norm));
        rotate(normed.as_ref().unwrap_or(x), &angles.tables().cos, &angles.tables().sin)
    }

    fn rope_backward(
        &self,
        x: &mut Tensor,
        norm: Option<Norm>,
        angles: &Angles,
        grad_out: &Tensor,
    ) {
        let mut grad = rotate(grad_out, &angles.tables().cos, &angles.tables().sin_back);
        if let Some(norm) = norm {
            grad = self.rms_norm_backward(x, norm, &grad, None);
        }
        x.copy_(&grad);
    }

    fn swiglu(&self, gate_up: &Tensor) -> Tensor {
        let halves = gate_up.chunk(2, 1);
        halves[0].silu().g_mul_(&halves[1])
    }

    fn swiglu_backward(&self, gate_up: Tensor, grad_out: Tensor) -> (Tensor, Tensor) {
        let halves = gate_up.chunk(2, 1);
        let (gate, up, activated) = (&halves[0], &halves[1], halves[0].silu());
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
        let mut all = capped.as_ref().unwrap_or(logits).log_softmax(-1, Kind::Float);
        let targets = targets.unsqueeze(1);
        let logprobs = all.gather(1, &targets, false).squeeze_dim(1);
        let entropies = (entropy || weights.is_some())
            .then(|| -(all.exp() * &all).sum_dim_intlist(1, true, None));
        if gradient {
            let of_entropy = weights.zip(entropies.as_ref()).map(|(weights, entropies)| {
                all.exp() * (&all + entropies) * -weights.narrow(1, 1, 1)
            });
            let mut grad = all.exp_().neg_().scatter_value_reduce_(1, &targets, 1.0, "add");
            if let Some((weights, of_entropy)) = weights.zip(of_entropy) {
                grad = grad * weights.narrow(1, 0, 1) + of_entropy;
            }
            if let Some(tanh) = tanh {
                grad *= 1.0 - tanh.square();
            }
            logits.copy_(&grad);
        }
        Logprobs { logprobs, entropy: entropies.filter(|_| entropy).map(|all| all.squeeze_dim(1)) }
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
        let rounded = Fp8::quantize(x);
        let product = rounded.values.to_kind(x.kind()).mm(&matrix.values.to_kind(x.kind()).tr());
        (product * rounded.scales * matrix.scales.tr()).to_kind(x.kind())
    }

    fn fp8_linear_backward(&self, grad_out: &Tensor, matrix: &Fp8) -> Tensor {
        let (kind, rounded) = (grad_out.kind(), Fp8::quantize(&(grad_out * matrix.scales.tr())));
        (rounded.values.to_kind(kind).mm(&matrix.values.to_kind(kind)) * rounded.scales)
            .to_kind(kind)
    }

    fn adamw(&self, values: &Tensor, gradient: &Tensor, means: [&Tensor; 2], step: AdamWStep) {
        let [values, gradients, means, squares] =
            [values, gradient, means[0], means[1]].map(|all| all.split(PIECE, 0));
        for (((mut values, gradient), mut mean), mut square) in
            values.into_iter().zip(gradients).zip(means).zip(squares)
        {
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
        // One transfer from the device for both. fp32 holds ids below 2^24 exactly.
        let both = Tensor::cat(&[ids.to_kind(Kind::Float), logprobs.gather(1, &ids, false)], 1);
        let both = Vec::<f32>::try_from(both.view(-1)).expect("it is a list of fp32 numbers");
        both.chunks(2).map(|pair| (pair[0] as u32, pair[1])).collect()
    }

    fn pack_matrix(&self, _: &Tensor) -> Option<Box<dyn PackedMatrix>> {
        None
    }

    fn kv_cache(&self, shape: CacheShape) -> Result<Box<dyn KvCache>> {
        Ok(Box::new(PlainCache::new(shape)?))
    }
}

fn rotate(x: &Tensor, cos: &Tensor, signed_sin: &Tensor) -> Tensor {
    let halves = x.chunk(2, -1);
    (x * cos).addcmul_(&Tensor::cat(&[&halves[1], &halves[0]], -1), signed_sin)
}

fn invert_cdf(logprobs: &Tensor, uniform: &[f32]) -> Tensor {
    let cumulative = logprobs.exp().cumsum(-1, Kind::Float);
    let last = cumulative.size()[1] - 1;
    let points = upload(&Tensor::from_slice(uniform), logprobs.device());
    (points.unsqueeze(1) * cumulative.narrow(1, last, 1))
        .searchsorted(&cumulative, false, true, "right", None::<Tensor>)
        .clamp_max(last)
}
