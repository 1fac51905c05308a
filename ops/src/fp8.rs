//! Matrices in FP8 (E4M3), with an fp32 scale for each row.
//!
//! A weight matrix is stored once, for both passes. The backward product sums over the matrix's
//! rows, so it multiplies the row scales into the incoming gradient before rounding the gradient.

use anyhow::Result;
use tch::{Device, Kind, Tensor};

/// The largest finite number in E4M3.
pub(crate) const E4M3_MAX: f64 = 448.0;

/// A quantised matrix, which stands for `values * scales`.
pub struct Fp8 {
    /// E4M3 `[rows, columns]`
    pub(crate) values: Tensor,
    /// fp32 `[rows, 1]`
    pub(crate) scales: Tensor,
}

impl Fp8 {
    /// A GPU's FP8 product needs both dimensions of a matrix to be multiples of this.
    pub const SIDE_STEP: i64 = 16;

    /// Allocates an uninitialised matrix, for [`Fp8::fill`] to write.
    pub fn empty([rows, columns]: [i64; 2], device: Device) -> Result<Self> {
        Ok(Self {
            values: Tensor::f_empty([rows, columns], (Kind::Float8e4m3fn, device))?,
            scales: Tensor::f_empty([rows, 1], (Kind::Float, device))?,
        })
    }

    /// Quantises `rows`, `[count, columns]`, into the matrix from `first_row` on.
    pub fn fill(&mut self, first_row: i64, rows: &Tensor) {
        let quantized = Self::quantize(&rows.to(self.values.device()));
        let count = rows.size()[0];
        self.values.narrow(0, first_row, count).copy_(&quantized.values);
        self.scales.narrow(0, first_row, count).copy_(&quantized.scales);
    }

    /// Another handle to the same storage.
    pub fn shallow_clone(&self) -> Self {
        Self { values: self.values.shallow_clone(), scales: self.scales.shallow_clone() }
    }

    /// Dequantises the matrix to fp32 `[rows, columns]`.
    pub fn expand(&self) -> Tensor {
        self.values.to_kind(Kind::Float).g_mul_(&self.scales)
    }

    /// Scales each row so that its largest magnitude becomes [`E4M3_MAX`], and rounds to E4M3.
    pub(crate) fn quantize(matrix: &Tensor) -> Self {
        let scales = matrix.abs().amax(1, true).to_kind(Kind::Float).clamp_min(1e-30) / E4M3_MAX;
        Self { values: (matrix / &scales).to_kind(Kind::Float8e4m3fn), scales }
    }
}
