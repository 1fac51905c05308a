//! [`Ops`] for CPUs. Each method uses a kernel from [`crate::kernels`] if the CPU, the dtype and
//! the tensor's width allow one, and otherwise calls the plain twin.

mod attention;
mod kv_cache;
mod slices;

use anyhow::Result;
use tch::{Kind, Tensor};

use self::kv_cache::{Bf16Cache, Fp32Cache};
use self::slices::{bf16_slice, bf16_slice_mut, f32_slice, new_bf16, new_f32};
use crate::angles::Angles;
use crate::attention::{Attention, KeysValues, Sequences};
use crate::fp8::Fp8;
use crate::kernels::{Fp32Kernels, Kernels, Matrix, WIDTH_STEP};
use crate::kv_cache::{CacheShape, KvCache};
use crate::nf4::Nf4;
use crate::ops::{AdamWStep, Logprobs, Norm, Ops, PackedMatrix, Softmax};
use crate::plain::Plain;

/// The most rows for which the fp32 product kernel is used. MKL copies the weights for each
/// product, and with more rows than this the copy pays off.
const FEW_ROWS: i64 = 96;

/// [`Ops`] from this crate's CPU kernels, and from [`Plain`] for whatever the kernels do not cover.
#[derive(Clone, Copy, Debug)]
pub struct Cpu {
    plain: Plain,
    bf16: Option<Kernels>,
    fp32: Option<Fp32Kernels>,
}

impl Cpu {
    /// Returns `None` if this CPU has no kernels for the dtype `kind`.
    pub fn detect(kind: Kind, plain: Plain) -> Option<Self> {
        let bf16 = Kernels::detect().filter(|_| kind == Kind::BFloat16);
        let fp32 = Fp32Kernels::detect().filter(|_| kind == Kind::Float);
        (bf16.is_some() || fp32.is_some()).then_some(Self { plain, bf16, fp32 })
    }

    /// The bf16 kernels, if they are available and accept rows of `width` elements.
    fn bf16_kernels(&self, width: i64) -> Option<Kernels> {
        self.bf16.filter(|_| (width as usize).is_multiple_of(WIDTH_STEP))
    }

    /// The fp32 kernels, if they are available and accept rows of `width` elements.
    fn fp32_kernels(&self, width: i64) -> Option<Fp32Kernels> {
        self.fp32.filter(|_| (width as usize).is_multiple_of(WIDTH_STEP))
    }
}

impl Ops for Cpu {
    fn is_fused(&self) -> bool {
        self.bf16.is_some()
    }

    fn rms_norm(&self, x: &Tensor, norm: Norm) -> Tensor {
        let Some(kernels) = self.bf16_kernels(width(x)) else {
            return self.plain.rms_norm(x, norm);
        };
        new_bf16(&x.size(), |out| {
            kernels.norm(
                bf16_slice(&x.contiguous()),
                bf16_slice(norm.weight),
                norm.eps as f32,
                out,
            );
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
        let Some(kernels) = self.bf16_kernels(width(x)) else {
            return self.plain.rms_norm_backward(x, norm, grad_out, grad_residual);
        };

        let x = x.contiguous();
        let grad_out = grad_out.contiguous();
        let eps = norm.eps as f32;
        let mut grad = new_bf16(&x.size(), |out| {
            let weight = bf16_slice(norm.weight);
            kernels.norm_gradient(bf16_slice(&x), weight, eps, bf16_slice(&grad_out), out);
        });
        if let Some(grad_residual) = grad_residual {
            grad += grad_residual;
        }
        grad
    }

    fn rope(&self, x: &Tensor, norm: Option<Norm>, angles: &Angles) -> Tensor {
        let Some(kernels) = self.bf16_kernels(width(x)) else {
            return self.plain.rope(x, norm, angles);
        };
        let normed = norm.map(|norm| self.rms_norm(x, norm));
        let tables = angles.tables();
        rotate(kernels, normed.as_ref().unwrap_or(x), &tables.cos, &tables.sin)
    }

    fn rope_backward(
        &self,
        x: &mut Tensor,
        norm: Option<Norm>,
        angles: &Angles,
        grad_out: &Tensor,
    ) {
        let Some(kernels) = self.bf16_kernels(width(x)) else {
            return self.plain.rope_backward(x, norm, angles, grad_out);
        };

        let tables = angles.tables();
        let mut grad = rotate(kernels, grad_out, &tables.cos, &tables.sin_backward);
        if let Some(norm) = norm {
            grad = self.rms_norm_backward(x, norm, &grad, None);
        }
        x.copy_(&grad);
    }

    fn swiglu(&self, gate_up: &Tensor) -> Tensor {
        let inner = width(gate_up) / 2;
        let Some(kernels) = self.bf16_kernels(inner) else { return self.plain.swiglu(gate_up) };
        new_bf16(&[gate_up.size()[0], inner], |out| {
            kernels.gate(bf16_slice(gate_up), inner as usize, out);
        })
    }

    fn swiglu_backward(&self, gate_up: Tensor, mut grad_out: Tensor) -> (Tensor, Tensor) {
        let inner = width(&grad_out);
        let Some(kernels) = self.bf16_kernels(inner) else {
            return self.plain.swiglu_backward(gate_up, grad_out);
        };

        let grad = new_bf16(&gate_up.size(), |out| {
            kernels.gate_gradient(bf16_slice(&gate_up), inner as usize, bf16_slice(&grad_out), out);
        });
        // `grad_out` has been used, so its buffer takes the recomputed forward result.
        kernels.gate(bf16_slice(&gate_up), inner as usize, bf16_slice_mut(&mut grad_out));
        (grad, grad_out)
    }

    fn attention(&self, sequences: Sequences) -> Attention {
        match self.bf16_kernels(width(sequences.queries)) {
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
        match self.bf16_kernels(width(sequences.queries)) {
            Some(kernels) => {
                attention::backward(kernels, sequences, forward, grad_out, grad_prefix)
            }
            None => self.plain.attention_backward(sequences, forward, grad_out, grad_prefix),
        }
    }

    fn logprobs(&self, logits: &mut Tensor, targets: &Tensor, softmax: Softmax) -> Logprobs {
        // The kernels have no soft cap.
        let kernels = self.bf16_kernels(width(logits)).filter(|_| softmax.soft_cap.is_none());
        let Some(kernels) = kernels else {
            return self.plain.logprobs(logits, targets, softmax);
        };
        let targets = Vec::<i64>::try_from(targets).expect("the targets are a flat tensor of ids");
        let rows = targets.len() as i64;
        let logits = bf16_slice_mut(logits);

        if !softmax.entropy && softmax.weights.is_none() {
            let logprobs = new_f32(&[rows], |out| kernels.score(logits, &targets, out));
            return Logprobs { logprobs, entropy: None };
        }

        // By default, the gradient is that of the log-probability alone.
        let default_weights = || Tensor::from_slice(&[1.0_f32, 0.0]).repeat([rows]);
        let weights = softmax.weights.map_or_else(default_weights, Tensor::contiguous);
        let scores = new_f32(&[rows, 2], |out| {
            kernels.score_with_entropy(logits, &targets, f32_slice(&weights), out);
        });
        let column = |index| scores.select(1, index).contiguous();
        Logprobs { logprobs: column(0), entropy: softmax.entropy.then(|| column(1)) }
    }

    fn linear(&self, x: &Tensor, matrix: &Tensor, onto: Option<Tensor>) -> Tensor {
        let rows = x.size()[0];
        let inputs = width(x);
        let beats_mkl =
            |kernels: &Fp32Kernels| !kernels.is_outdone() && (1..=FEW_ROWS).contains(&rows);
        let Some(kernels) = self.fp32_kernels(inputs).filter(beats_mkl) else {
            return self.plain.linear(x, matrix, onto);
        };

        let mut product = new_f32(&[rows, matrix.size()[0]], |out| {
            kernels.apply(f32_slice(matrix), inputs as usize, f32_slice(&x.contiguous()), out);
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
        // The kernel does not do greedy decoding.
        match self.bf16_kernels(width(logits)).filter(|_| temperature != 0.0) {
            Some(kernels) => kernels.draw(bf16_slice(logits), temperature as f32, uniform),
            None => self.plain.sample(logits, temperature, uniform),
        }
    }

    fn pack_matrix(&self, matrix: &Tensor) -> Option<Box<dyn PackedMatrix>> {
        let outputs = matrix.size()[0];
        let inputs = width(matrix);
        let kernels = self.bf16_kernels(outputs).and(self.bf16_kernels(inputs))?;
        let matrix = kernels.matrix(bf16_slice(matrix), inputs as usize);
        Some(Box::new(Packed { kernels, matrix }))
    }

    fn kv_cache(&self, shape: CacheShape) -> Result<Box<dyn KvCache>> {
        let [_, _, head_size] = shape.heads;
        if shape.fp8 {
            self.plain.kv_cache(shape)
        } else if let Some(kernels) = self.bf16_kernels(head_size) {
            Ok(Box::new(Bf16Cache::new(kernels, shape)))
        } else if let Some(kernels) = self.fp32_kernels(head_size) {
            Ok(Box::new(Fp32Cache::new(kernels, shape)?))
        } else {
            self.plain.kv_cache(shape)
        }
    }
}

/// A bf16 weight matrix in the layout of the kernels' product.
struct Packed {
    kernels: Kernels,
    matrix: Matrix,
}

impl PackedMatrix for Packed {
    fn apply(&self, x: &Tensor, onto: Option<Tensor>) -> Tensor {
        let Self { kernels, matrix } = self;
        new_bf16(&[x.size()[0], matrix.outputs() as i64], |out| {
            let addend = onto.as_ref().map_or(&[][..], bf16_slice);
            kernels.apply_onto(matrix, bf16_slice(x), addend, out);
        })
    }
}

/// The size of the last dimension.
fn width(x: &Tensor) -> i64 {
    x.size()[x.dim() - 1]
}

/// The rotary embedding of `[T, heads, D]`, from tables of `[T, 1, D]`.
fn rotate(kernels: Kernels, x: &Tensor, cos: &Tensor, signed_sin: &Tensor) -> Tensor {
    new_bf16(&x.size(), |out| {
        let tables = [bf16_slice(cos), bf16_slice(signed_sin)];
        kernels.rotate(bf16_slice(&x.contiguous()), tables, width(x) as usize, out);
    })
}
