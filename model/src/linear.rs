//! The frozen weights of a group of projections, stacked into one matrix.

use anyhow::Result;
use arc_data::files::bad_input;
use arc_ops::{Fp8, Nf4, Ops, PackedMatrix};
use tch::{Kind, Tensor};

use crate::config::{Projection, Quantization};
use crate::runtime::Runtime;
use crate::weights::TensorFiles;

pub(crate) enum Linear {
    Dense(Tensor),
    Nf4(Nf4),
    Fp8(Fp8),
    /// The sampler's copy, which only goes forward.
    Packed(Box<dyn PackedMatrix>),
}

/// Two factors whose product is added to that with the frozen matrix.
pub(crate) type Update<'a> = Option<(&'a Tensor, &'a Tensor)>;

impl Linear {
    /// Reads the `parts` of `layer`, which each have `inputs` columns.
    pub(crate) fn load(
        files: &TensorFiles,
        layer: &str,
        (inputs, parts): (i64, &[Projection]),
        quantization: Quantization,
        runtime: Runtime,
    ) -> Result<Self> {
        let shape = [parts.iter().map(|(_, rows)| rows).sum(), inputs];
        let mut linear = match quantization {
            Quantization::None => Self::Dense(Tensor::f_empty(shape, runtime.options())?),
            Quantization::Nf4 => Self::Nf4(Nf4::empty(shape, runtime.options())?),
            Quantization::Fp8 => Self::Fp8(Fp8::empty(shape, runtime.device)?),
        };
        let mut first = 0;
        for &(part, rows) in parts {
            let name = format!("{layer}.{part}.weight");
            match &mut linear {
                Self::Dense(all) => files.read_into(&name, &mut all.narrow(0, first, rows))?,
                Self::Nf4(all) => {
                    require(rows * inputs % Nf4::BLOCK == 0, part, "blocks of 64 weights")?;
                    let fill = |start, piece: &Tensor| all.fill(first * inputs + start, piece);
                    files.read_pieces(&name, &[rows, inputs], runtime.device, fill)?;
                }
                Self::Fp8(all) => {
                    let divides = rows % Fp8::SIDE_STEP == 0 && inputs % Fp8::SIDE_STEP == 0;
                    require(divides, part, "squares of 16 by 16 weights")?;
                    let mut whole = Tensor::f_empty([rows, inputs], (Kind::Float, runtime.device))?;
                    files.read_into(&name, &mut whole)?;
                    all.fill(first, &whole);
                }
                Self::Packed(_) => unreachable!("it was made above"),
            }
            first += rows;
        }
        Ok(linear)
    }

    pub(crate) fn shallow_clone(&self) -> Self {
        match self {
            Self::Dense(matrix) => Self::Dense(matrix.shallow_clone()),
            Self::Nf4(matrix) => Self::Nf4(matrix.shallow_clone()),
            Self::Fp8(matrix) => Self::Fp8(matrix.shallow_clone()),
            Self::Packed(_) => unreachable!("the sampler's copy is never trained or copied"),
        }
    }

    /// A matrix as the sampler's steps use it best.
    pub(crate) fn for_few_rows(ops: &dyn Ops, matrix: Tensor) -> Self {
        ops.pack_matrix(&matrix).map_or(Self::Dense(matrix), Self::Packed)
    }

    /// `[T, inputs]` to `[T, outputs]`.
    pub(crate) fn forward(&self, ops: &dyn Ops, x: &Tensor, update: Update) -> Tensor {
        match self {
            Self::Dense(_) | Self::Nf4(_) => ops.linear(x, &self.matrix(ops), product(update)),
            Self::Fp8(matrix) => plus(ops.fp8_linear(x, matrix), update),
            Self::Packed(matrix) => matrix.apply(x, product(update)),
        }
    }

    pub(crate) fn backward(&self, ops: &dyn Ops, grad_out: &Tensor, update: Update) -> Tensor {
        if let Self::Fp8(matrix) = self {
            return plus(ops.fp8_linear_backward(grad_out, matrix), update);
        }
        match product(update) {
            Some(small) => plus(small, Some((grad_out, &self.matrix(ops)))),
            None => grad_out.mm(&self.matrix(ops)),
        }
    }

    /// `[outputs, inputs]`
    pub(crate) fn matrix(&self, ops: &dyn Ops) -> Tensor {
        match self {
            Self::Dense(matrix) => matrix.shallow_clone(),
            Self::Nf4(matrix) => ops.expand_nf4(matrix),
            Self::Fp8(matrix) => matrix.expand(),
            Self::Packed(_) => unreachable!("the sampler's copy is never trained or copied"),
        }
    }
}

/// The small product goes first where it can. The large one then hides the reading of its result,
/// and their sum is rounded once, so that bf16 does not round a small update away.
fn product(update: Update) -> Option<Tensor> {
    update.map(|(left, right)| left.mm(right))
}

fn plus(mut sum: Tensor, update: Update) -> Tensor {
    if let Some((left, right)) = update {
        let _ = sum.addmm_(left, right);
    }
    sum
}

fn require(divides: bool, part: &str, pieces: &str) -> Result<()> {
    let message = format!("{part} does not divide into {pieces}");
    if divides { Ok(()) } else { Err(bad_input(message, "leave out `model.quantization`")) }
}
