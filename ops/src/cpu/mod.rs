//! The kernels of `arc_kernels`, wherever the CPU, the number type and the width allow them.

mod attention;
mod kv_cache;
mod slices;

use anyhow::Result;
use tch::{Kind, Tensor};

use self::kv_cache::{Bf16Cache, Fp32Cache};
use self::slices::{filled, filled_with_floats, floats, numbers, numbers_mut};
use crate::angles::Angles;
use crate::attention::{Attention, KeysValues, Sequences};
use crate::fp8::Fp8;
use crate::kernels::{Fp32Kernels, Kernels, Matrix, WIDTH_STEP};
use crate::kv_cache::{CacheShape, KvCache};
use crate::nf4::Nf4;
use crate::ops::{AdamWStep, Logprobs, Norm, Ops, PackedMatrix, Softmax};
use crate::plain::Plain;

/// With more rows, MKL repays its copy of the weights.
const FEW_ROWS: i64 = 96;

/// [`Ops`] from our own kernels for some CPUs, and from [`Plain`] for what they do not cover.
#[derive(Clone, Copy, Debug)]
pub struct Cpu {
    plain: Plain,
    bf16: Option<Kernels>,
    fp32: Option<Fp32Kernels>,
}

impl Cpu {
    /// `None` if this CPU has no kernels for that number type.
    pub fn detect(kind: Kind, plain: Plain) -> Option<Self> {
        let bf16 = Kernels::detect().filter(|_| kind == Kind::BFloat16);
        let fp32 = Fp32Kernels::detect().filter(|_| kind == Kind::Float);
        (bf16.is_some() || fp32.is_some()).then_some(Self { plain, bf16, fp32 })
    }

    /// The bf16 kernels, if they take rows of that width.
    fn bf16(&self, width: i64) -> Option<Kernels> {
        self.bf16.filter(|_| (width as usize).is_multiple_of(WIDTH_STEP))
    }

    fn fp32(&self, width: i64) -> Option<Fp32Kernels> {
        self.fp32.filter(|_| (width as usize).is_multiple_of(WIDTH_STEP))
    }
}

impl Ops for Cpu {
    fn is_fused(&self) -> bool {
        self.bf16.is_some()
    }

    fn rms_norm(&self, x: &Tensor, norm: Norm) -> Tensor {
        let Some(kernels) = self.bf16(width(x)) else { return self.plain.rms_norm(x, norm) };
        filled(&x.size(), |out| {
            kernels.norm(numbers(&x.contiguous()), numbers(norm.weight), norm.eps as f32, out);
        })
    }

    fn add_rms_norm(&self, mut x: Tensor, residual: &Tensor, norm: Norm) -> (Tensor, Tensor) {
        let normed = self.rms_norm(&x.g_add_(residual), norm);
        (x, normed)
    }

    fn rms_norm_backward(
        &self,
        x: &Tensor,
        norm: Norm,
        grad_out: &Tensor,
        grad_residual: Option<&Tensor>,
    ) -> Tensor {
        let Some(kernels) = self.bf16(width(x)) else {
            return self.plain.rms_norm_backward(x, norm, grad_out, grad_residual);
        };
        let (x, grad_out, eps) = (x.contiguous(), grad_out.contiguous(), norm.eps as f32);
        let mut grad = filled(&x.size(), |out| {
            kernels.norm_gradient(numbers(&x), numbers(norm.weight), eps, numbers(&grad_out), out);
        });
        if let Some(grad_residual) = grad_residual {
            grad += grad_residual;
        }
        grad
    }

    fn rope(&self, x: &Tensor, norm: Option<Norm>, angles: &Angles) -> Tensor {
        let Some(kernels) = self.bf16(width(x)) else { return self.plain.rope(x, norm, angles) };
        let normed = norm.map(|norm| self.rms_norm(x, norm));
        rotate(kernels, normed.as_ref().unwrap_or(x), [&angles.tables().cos, &angles.tables().sin])
    }

    fn rope_backward(
        &self,
        x: &mut Tensor,
        norm: Option<Norm>,
        angles: &Angles,
        grad_out: &Tensor,
    ) {
        let Some(kernels) = self.bf16(width(x)) else {
            return self.plain.rope_backward(x, norm, angles, grad_out);
        };
        let mut grad = rotate(kernels, grad_out, [&angles.tables().cos, &angles.tables().sin_back]);
        if let Some(norm) = norm {
            grad = self.rms_norm_backward(x, norm, &grad, None);
        }
        x.copy_(&grad);
    }

    fn swiglu(&self, gate_up: &Tensor) -> Tensor {
        let inner = width(gate_up) / 2;
        let Some(kernels) = self.bf16(inner) else { return self.plain.swiglu(gate_up) };
        filled(&[gate_up.size()[0], inner], |out| {
            kernels.gate(numbers(gate_up), inner as usize, out);
        })
    }

    fn swiglu_backward(&self, gate_up: Tensor, mut grad_out: Tensor) -> (Tensor, Tensor) {
        let inner = width(&grad_out);
        let Some(kernels) = self.bf16(inner) else {
            return self.plain.swiglu_backward(gate_up, grad_out);
        };
        let grad = filled(&gate_up.size(), |out| {
            kernels.gate_gradient(numbers(&gate_up), inner as usize, numbers(&grad_out), out);
        });
        kernels.gate(numbers(&gate_up), inner as usize, numbers_mut(&mut grad_out));
        (grad, grad_out)
    }

    fn attention(&self, sequences: Sequences) -> Attention {
        match self.bf16(width(sequences.queries)) {
            Some(kernels) => attention::forward(kernels, sequences),
            None => self.plain.attention(sequences),
        }
    }

    fn attention_backward(
        &self,
        sequences: Sequences,
        forward: &Attention,
        grad_out: &Tensor,
        grad_prefix: Option<&mut KeysValues>,
    ) -> (Tensor, KeysValues) {
        match self.bf16(width(sequences.queries)) {
            Some(kernels) => {
                attention::backward(kernels, sequences, forward, grad_out, grad_prefix)
            }
            None => self.plain.attention_backward(sequences, forward, grad_out, grad_prefix),
        }
    }

    fn logprobs(&self, logits: &mut Tensor, targets: &Tensor, softmax: Softmax) -> Logprobs {
        let Some(kernels) = self.bf16(width(logits)).filter(|_| softmax.soft_cap.is_none()) else {
            return self.plain.logprobs(logits, targets, softmax);
        };
        let targets = Vec::<i64>::try_from(targets).expect("they are a list of ids");
        let (rows, logits) = (targets.len() as i64, numbers_mut(logits));
        if !softmax.entropy && softmax.weights.is_none() {
            let logprobs = filled_with_floats(&[rows], |out| kernels.score(logits, &targets, out));
            return Logprobs { logprobs, entropy: None };
        }
        let usual = || Tensor::from_slice(&[1.0_f32, 0.0]).repeat([rows]);
        let weights = softmax.weights.map_or_else(usual, Tensor::contiguous);
        let scores = filled_with_floats(&[rows, 2], |out| {
            kernels.score_with_entropy(logits, &targets, floats(&weights), out);
        });
        let column = |at| scores.select(1, at).contiguous();
        Logprobs { logprobs: column(0), entropy: softmax.entropy.then(|| column(1)) }
    }

    fn linear(&self, x: &Tensor, matrix: &Tensor, onto: Option<Tensor>) -> Tensor {
        let (rows, inputs) = (x.size()[0], width(x));
        let is_quicker = |own: &Fp32Kernels| !own.is_outdone() && (1..=FEW_ROWS).contains(&rows);
        let Some(kernels) = self.fp32(inputs).filter(is_quicker) else {
            return self.plain.linear(x, matrix, onto);
        };
        let mut product = filled_with_floats(&[rows, matrix.size()[0]], |out| {
            kernels.apply(floats(matrix), inputs as usize, floats(&x.contiguous()), out);
        });
        if let Some(onto) = onto {
            product += onto;
        }
        product
    }

    fn expand_nf4(&self, matrix: &Nf4) -> Tensor {
        self.plain.expand_nf4(matrix)
    }

    fn fp8_linear(&self, x: &Tensor, matrix: &Fp8) -> Tensor {
        self.plain.fp8_linear(x, matrix)
    }

    fn fp8_linear_backward(&self, grad_out: &Tensor, matrix: &Fp8) -> Tensor {
        self.plain.fp8_linear_backward(grad_out, matrix)
    }

    fn adamw(&self, values: &Tensor, gradient: &Tensor, means: [&Tensor; 2], step: AdamWStep) {
        self.plain.adamw(values, gradient, means, step);
    }

    fn sample(&self, logits: &Tensor, temperature: f64, uniform: &[f32]) -> Vec<(u32, f32)> {
        match self.bf16(width(logits)).filter(|_| temperature != 0.0) {
            Some(kernels) => kernels.draw(numbers(logits), temperature as f32, uniform),
            None => self.plain.sample(logits, temperature, uniform),
        }
    }

    fn pack_matrix(&self, matrix: &Tensor) -> Option<Box<dyn PackedMatrix>> {
        let kernels = self.bf16(matrix.size()[0]).and(self.bf16(width(matrix)))?;
        Some(Box::new(Packed(kernels, kernels.matrix(numbers(matrix), width(matrix) as usize))))
    }

    fn kv_cache(&self, shape: CacheShape) -> Result<Box<dyn KvCache>> {
        match (self.bf16(shape.heads[2]), self.fp32(shape.heads[2])) {
            (Some(kernels), _) => Ok(Box::new(Bf16Cache::new(kernels, shape))),
            (_, Some(kernels)) => Ok(Box::new(Fp32Cache::new(kernels, shape)?)),
            _ => self.plain.kv_cache(shape),
        }
    }
}

struct Packed(Kernels, Matrix);

impl PackedMatrix for Packed {
    fn apply(&self, x: &Tensor, onto: Option<Tensor>) -> Tensor {
        let Self(kernels, matrix) = self;
        filled(&[x.size()[0], matrix.outputs() as i64], |out| {
            kernels.apply_onto(matrix, numbers(x), onto.as_ref().map_or(&[], numbers), out);
        })
    }
}

fn width(x: &Tensor) -> i64 {
    x.size()[x.dim() - 1]
}

fn rotate(kernels: Kernels, x: &Tensor, tables: [&Tensor; 2]) -> Tensor {
    filled(&x.size(), |out| {
        kernels.rotate(numbers(&x.contiguous()), tables.map(numbers), width(x) as usize, out);
    })
}
