//! A frozen linear layer, dense or quantised, forward and backward. Its matrix is the stacked
//! weights of a [`ProjectionGroup`], or the output layer's.

use anyhow::Result;
use arc_data::files::bad_input;
use arc_ops::{Fp8, MOST_DECODING_ROWS, Nf4, Ops, PackedMatrix};
use tch::{Kind, Tensor};

use crate::config::Quantization;
use crate::projections::ProjectionGroup;
use crate::runtime::Runtime;
use crate::weights::TensorFiles;

/// A frozen `[outputs, inputs]` matrix.
pub(crate) enum Linear {
    Dense(Tensor),
    Nf4(Nf4),
    Fp8(Fp8),
    /// The sampler's copy, laid out for few rows. It has only a forward pass.
    Packed(Box<dyn PackedMatrix>),
}

/// LoRA's part of a result, `left @ right`, which is added to the frozen matrix's part.
#[derive(Clone, Copy)]
pub(crate) struct LoraTerm<'a> {
    /// `[T, rank]`
    pub(crate) left: &'a Tensor,
    /// `[rank, width of the result]`
    pub(crate) right: &'a Tensor,
}

impl Linear {
    /// Reads and stacks the weights of `group` in the block named `layer`, quantising on the way.
    pub(crate) fn load(
        files: &TensorFiles,
        layer: &str,
        group: &ProjectionGroup,
        quantization: Quantization,
        runtime: Runtime,
    ) -> Result<Self> {
        let inputs = group.inputs;
        let shape = [group.outputs(), inputs];
        let mut linear = match quantization {
            Quantization::None => Self::Dense(Tensor::f_empty(shape, runtime.options())?),
            Quantization::Nf4 => Self::Nf4(Nf4::empty(shape, runtime.options())?),
            Quantization::Fp8 => Self::Fp8(Fp8::empty(shape, runtime.device)?),
        };

        let mut first_row = 0;
        for part in &group.parts {
            let name = format!("{layer}.{}.weight", part.name);
            let rows = part.outputs;
            match &mut linear {
                Self::Dense(stacked) => {
                    files.read_into(&name, &mut stacked.narrow(0, first_row, rows))?;
                }
                Self::Nf4(stacked) => {
                    if rows * inputs % Nf4::BLOCK != 0 {
                        return Err(cannot_quantize(part.name, "blocks of 64 weights"));
                    }
                    files.read_pieces(&name, &[rows, inputs], runtime.device, |start, piece| {
                        stacked.fill(first_row * inputs + start, piece);
                    })?;
                }
                Self::Fp8(stacked) => {
                    if rows % Fp8::SIDE_STEP != 0 || inputs % Fp8::SIDE_STEP != 0 {
                        return Err(cannot_quantize(part.name, "squares of 16 by 16 weights"));
                    }
                    let mut exact = Tensor::f_empty([rows, inputs], (Kind::Float, runtime.device))?;
                    files.read_into(&name, &mut exact)?;
                    stacked.fill(first_row, &exact);
                }
                Self::Packed(_) => unreachable!("no quantisation gives a packed matrix"),
            }
            first_row += rows;
        }
        Ok(linear)
    }

    /// The layout of `matrix` that is fastest for the few rows of a sampler's step.
    pub(crate) fn for_few_rows(ops: &dyn Ops, matrix: Tensor) -> Self {
        match ops.pack_matrix(&matrix) {
            Some(packed) => Self::Packed(packed),
            None => Self::Dense(matrix),
        }
    }

    pub(crate) fn shallow_clone(&self) -> Self {
        match self {
            Self::Dense(matrix) => Self::Dense(matrix.shallow_clone()),
            Self::Nf4(matrix) => Self::Nf4(matrix.shallow_clone()),
            Self::Fp8(matrix) => Self::Fp8(matrix.shallow_clone()),
            Self::Packed(_) => unreachable!("the sampler's copy is never trained or copied"),
        }
    }

    /// Maps `[T, inputs]` to `[T, outputs]`.
    ///
    /// Where it can, LoRA's term is computed first and the frozen matmul accumulates onto it. The
    /// large matmul then hides the time of reading that term, and the sum is rounded only once, so
    /// that bf16 does not round a small update away. The backward pass does the same.
    pub(crate) fn forward(&self, ops: &dyn Ops, x: &Tensor, lora: Option<LoraTerm>) -> Tensor {
        match self {
            Self::Fp8(matrix) => with_lora_added(ops.fp8_linear(x, matrix), lora),
            _ => self.forward_onto(ops, x, lora.map(LoraTerm::compute)),
        }
    }

    /// Whether the matmul can accumulate onto LoRA's term, as [`Linear::forward_onto`] needs.
    pub(crate) fn can_accumulate(&self) -> bool {
        !matches!(self, Self::Fp8(_))
    }

    /// Maps `[T, inputs]` to `[T, outputs]`, and adds `onto` if it is given.
    pub(crate) fn forward_onto(&self, ops: &dyn Ops, x: &Tensor, onto: Option<Tensor>) -> Tensor {
        match self {
            Self::Nf4(matrix) if uses_decoding_kernels(ops, x) && matrix.has_whole_blocks() => {
                ops.nf4_linear(x, matrix, onto)
            }
            Self::Dense(_) | Self::Nf4(_) => ops.linear(x, &self.matrix(ops), onto),
            Self::Packed(matrix) => matrix.apply(x, onto),
            Self::Fp8(_) => unreachable!("an FP8 product cannot accumulate"),
        }
    }

    /// Maps the gradient of the output, `[T, outputs]`, to the gradient of the input,
    /// `[T, inputs]`.
    pub(crate) fn backward(
        &self,
        ops: &dyn Ops,
        grad_out: &Tensor,
        lora: Option<LoraTerm>,
    ) -> Tensor {
        if let Self::Fp8(matrix) = self {
            return with_lora_added(ops.fp8_linear_backward(grad_out, matrix), lora);
        }
        let Some(lora) = lora else {
            return grad_out.mm(&self.matrix(ops));
        };

        let mut grad_in = lora.compute();
        let _ = grad_in.addmm_(grad_out, &self.matrix(ops));
        grad_in
    }

    /// The weights as a dense `[outputs, inputs]` tensor. A quantised matrix is expanded into new
    /// memory on each call.
    pub(crate) fn matrix(&self, ops: &dyn Ops) -> Tensor {
        match self {
            Self::Dense(matrix) => matrix.shallow_clone(),
            Self::Nf4(matrix) => ops.expand_nf4(matrix),
            Self::Fp8(matrix) => matrix.expand(),
            Self::Packed(_) => unreachable!("the sampler's copy is never trained or copied"),
        }
    }
}

impl LoraTerm<'_> {
    fn compute(self) -> Tensor {
        self.left.mm(self.right)
    }
}

/// Whether `ops` has decoding kernels, and `x`, `[T, width]`, has few enough rows for them.
pub(crate) fn uses_decoding_kernels(ops: &dyn Ops, x: &Tensor) -> bool {
    ops.has_decoding_kernels() && x.size()[0] <= MOST_DECODING_ROWS
}

fn with_lora_added(mut result: Tensor, lora: Option<LoraTerm>) -> Tensor {
    if let Some(LoraTerm { left, right }) = lora {
        let _ = result.addmm_(left, right);
    }
    result
}

fn cannot_quantize(projection: &str, pieces: &str) -> anyhow::Error {
    let message = format!("{projection} does not divide into {pieces}");
    bad_input(message, "leave out `model.quantization`")
}
