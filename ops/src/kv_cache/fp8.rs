//! How an FP8 cache stores keys and values: in E4M3, with a bf16 scale for each token and head.
//!
//! A scale maps its head's largest magnitude to E4M3's maximum, so no outlier saturates, and the
//! largest outlier keeps nearly the precision of bf16. `paged_attention.py` stores the same bits.

use tch::{Kind, Tensor};

use crate::fp8::E4M3_MAX;

/// The dtype of the scales.
pub(super) const SCALE_KIND: Kind = Kind::BFloat16;

/// The bytes that an FP8 cache takes for one head of one token's key or value.
pub fn fp8_head_bytes(head_size: usize) -> usize {
    head_size + SCALE_KIND.elt_size_in_bytes()
}

pub(super) struct QuantizedHeads {
    /// `[.., D]`: E4M3 numbers as plain bytes, which every device can copy and index.
    pub(super) codes: Tensor,
    /// `[.., 1]`
    pub(super) scales: Tensor,
}

impl QuantizedHeads {
    /// Quantises `heads`, `[.., D]`.
    pub(super) fn new(heads: &Tensor) -> Self {
        let heads = heads.to_kind(Kind::Float);
        let largest = heads.abs().amax(-1, true).clamp_min(1e-30);
        let scales = (largest * E4M3_MAX.recip()).to_kind(SCALE_KIND);
        let rounded = (heads / scales.to_kind(Kind::Float)).to_kind(Kind::Float8e4m3fn);
        Self { codes: rounded.view_dtype(Kind::Uint8), scales }
    }

    /// Dequantises to `[.., D]` in the dtype `kind`.
    pub(super) fn expand(&self, kind: Kind) -> Tensor {
        self.codes.view_dtype(Kind::Float8e4m3fn).to_kind(kind).g_mul_(&self.scales.to_kind(kind))
    }
}
