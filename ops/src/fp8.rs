//! FP8 (E4M3) with an fp32 scale for each row.
//!
//! A weight is held once. The backward product sums over its rows, so their scales move into the
//! incoming gradient before that is rounded.

use anyhow::Result;
use tch::{Device, Kind, Tensor};

const LARGEST: f64 = 448.0;

pub struct Fp8 {
    /// `[rows, columns]`
    pub(crate) values: Tensor,
    /// `[rows, 1]`
    pub(crate) scales: Tensor,
}

impl Fp8 {
    /// A GPU's FP8 product takes sides that are multiples of this.
    pub const SIDE_STEP: i64 = 16;

    pub fn empty([rows, columns]: [i64; 2], device: Device) -> Result<Self> {
        Ok(Self {
            values: Tensor::f_empty([rows, columns], (Kind::Float8e4m3fn, device))?,
            scales: Tensor::f_empty([rows, 1], (Kind::Float, device))?,
        })
    }

    /// Quantises whole rows, from row number `first` on.
    pub fn fill(&mut self, first: i64, rows: &Tensor) {
        let (rounded, count) = (Self::quantize(&rows.to(self.values.device())), rows.size()[0]);
        self.values.narrow(0, first, count).copy_(&rounded.values);
        self.scales.narrow(0, first, count).copy_(&rounded.scales);
    }

    pub fn shallow_clone(&self) -> Self {
        Self { values: self.values.shallow_clone(), scales: self.scales.shallow_clone() }
    }

    pub fn expand(&self) -> Tensor {
        self.values.to_kind(Kind::Float).g_mul_(&self.scales)
    }

    pub(crate) fn quantize(matrix: &Tensor) -> Self {
        let scales = matrix.abs().amax(1, true).to_kind(Kind::Float).clamp_min(1e-30) / LARGEST;
        Self { values: (matrix / &scales).to_kind(Kind::Float8e4m3fn), scales }
    }
}
