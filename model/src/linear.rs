//! The frozen weights of a group of projections, stacked into one matrix.

use anyhow::Result;
use arc_files::bad_input;
use arc_kernels::{Kernels, Matrix};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tch::Tensor;

use crate::config::Projection;
use crate::nf4::{self, Nf4};
use crate::runtime::Runtime;
use crate::slices::{filled, filled_with_floats, floats, numbers};
use crate::weights::TensorFiles;

/// With more, MKL repays its copy of the weights.
const FEW_ROWS: i64 = 96;

/// How the blocks' linear layers are held. The embedding and the output layer are never quantised.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Quantization {
    /// In the model's number type.
    #[default]
    None,
    /// In 4 bits, as QLoRA has them.
    Nf4,
}

pub(crate) enum Linear {
    Dense(Tensor),
    Nf4(Nf4),
    /// It can only be applied.
    LaidOut(Kernels, Matrix),
}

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
            Quantization::Nf4 => Self::Nf4(Nf4::empty(shape, runtime)?),
        };
        let mut first = 0;
        for &(name, rows) in parts {
            if quantization == Quantization::Nf4 && rows * inputs % nf4::BLOCK != 0 {
                let message = format!("{name} does not divide into blocks of 64 weights");
                return Err(bad_input(message, "leave out `model.quantization`"));
            }
            let name = format!("{layer}.{name}.weight");
            files.read_pieces(&name, &[rows, inputs], |start, piece| match &mut linear {
                Self::Dense(all) => {
                    all.view(-1).narrow(0, first + start, piece.size()[0]).copy_(piece);
                }
                Self::Nf4(all) => all.fill(first + start, piece),
                Self::LaidOut(..) => unreachable!("it was made above"),
            })?;
            first += rows * inputs;
        }
        Ok(linear)
    }

    /// A matrix as the sampler's steps use it best.
    pub(crate) fn for_few_rows(matrix: Tensor, runtime: Runtime) -> Self {
        let (outputs, inputs) = (matrix.size()[0], matrix.size()[1]);
        match runtime.kernels_for(outputs).and(runtime.kernels_for(inputs)) {
            Some(kernels) => {
                Self::LaidOut(kernels, kernels.matrix(numbers(&matrix), inputs as usize))
            }
            None => Self::Dense(matrix),
        }
    }

    /// `[T, inputs]` to `[T, outputs]`.
    pub(crate) fn apply(&self, x: &Tensor, runtime: Runtime) -> Tensor {
        let (rows, inputs) = (x.size()[0], x.size()[1]);
        match (self, runtime.fp32_kernels_for(inputs)) {
            (Self::LaidOut(kernels, matrix), _) => {
                filled(&[rows, matrix.outputs() as i64], |out| {
                    kernels.apply(matrix, numbers(x), out);
                })
            }
            (Self::Dense(matrix), Some(kernels)) if (1..=FEW_ROWS).contains(&rows) => {
                filled_with_floats(&[rows, matrix.size()[0]], |out| {
                    kernels.apply(floats(matrix), inputs as usize, floats(&x.contiguous()), out);
                })
            }
            _ => x.mm(&self.matrix().tr()),
        }
    }

    /// `[outputs, inputs]`
    pub(crate) fn matrix(&self) -> Tensor {
        match self {
            Self::Dense(matrix) => matrix.shallow_clone(),
            Self::Nf4(matrix) => matrix.expand(),
            Self::LaidOut(..) => unreachable!("the sampler's copy is never trained or copied"),
        }
    }
}
