//! The frozen weights of a group of projections, stacked into one matrix.

use anyhow::Result;
use arc_files::bad_input;
use serde::{Deserialize, Serialize};
use tch::Tensor;

use crate::config::Projection;
use crate::nf4::{self, Nf4};
use crate::runtime::Runtime;
use crate::weights::TensorFiles;

/// How the blocks' linear layers are held. The embedding and the output layer are never quantised.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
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
            })?;
            first += rows * inputs;
        }
        Ok(linear)
    }

    /// `[outputs, inputs]`
    pub(crate) fn matrix(&self) -> Tensor {
        match self {
            Self::Dense(matrix) => matrix.shallow_clone(),
            Self::Nf4(matrix) => matrix.expand(),
        }
    }
}
