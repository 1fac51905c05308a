//! NF4, the 4-bit format of QLoRA. Each block of 64 weights is divided by its largest magnitude,
//! and each weight becomes the nearest of 16 levels.
//!
//! A matrix is expanded for each product, and held expanded no longer.

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use crate::upload::upload;

const BLOCK: i64 = Nf4::BLOCK;
/// Bounds the indices that expanding needs.
const BLOCKS_AT_ONCE: i64 = 1 << 16;

/// Quantiles of the normal distribution, scaled to reach -1 and 1, with an exact zero.
const LEVELS: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

pub struct Nf4 {
    pub(crate) columns: i64,
    /// `[blocks, 32]` bytes, the first weight of each pair in the high half.
    pub(crate) codes: Tensor,
    /// `[blocks, 1]`
    pub(crate) scales: Tensor,
    /// [`LEVELS`] in the model's number type.
    pub(crate) levels: Tensor,
    /// For each byte, its two levels read as one integer.
    pairs: Tensor,
}

impl Nf4 {
    /// The weights that share a scale.
    pub const BLOCK: i64 = 64;

    pub fn shallow_clone(&self) -> Self {
        let [codes, scales, levels, pairs] =
            [&self.codes, &self.scales, &self.levels, &self.pairs].map(Tensor::shallow_clone);
        Self { columns: self.columns, codes, scales, levels, pairs }
    }

    /// Room for a matrix whose size is a multiple of the block.
    pub fn empty([rows, columns]: [i64; 2], (kind, device): (Kind, Device)) -> Result<Self> {
        let blocks = rows * columns / BLOCK;
        let pairs: Vec<f32> = (0..256).flat_map(|b| [LEVELS[b >> 4], LEVELS[b & 15]]).collect();
        let pairs = upload(&Tensor::from_slice(&pairs), device).to_kind(kind);
        let whole = if kind == Kind::Float { Kind::Int64 } else { Kind::Int };
        Ok(Self {
            columns,
            codes: Tensor::f_empty([blocks, BLOCK / 2], (Kind::Uint8, device))?,
            scales: Tensor::f_empty([blocks, 1], (kind, device))?,
            levels: upload(&Tensor::from_slice(&LEVELS), device).to_kind(kind),
            pairs: pairs.view_dtype(whole),
        })
    }

    /// Quantises whole blocks, which begin with the matrix's weight number `start`.
    pub fn fill(&mut self, start: i64, weights: &Tensor) {
        let blocks = weights.to(self.codes.device()).to_kind(Kind::Float).view([-1, BLOCK]);
        let scales = blocks.abs().amax(1, true);
        let borders: Vec<f32> = LEVELS.windows(2).map(|pair| (pair[0] + pair[1]) / 2.0).collect();
        let borders = upload(&Tensor::from_slice(&borders), blocks.device());
        let levels = (blocks / scales.clamp_min(1e-30)).bucketize(&borders, true, false);
        let levels = levels.to_kind(Kind::Uint8).view([-1, BLOCK / 2, 2]);
        let (first, count) = (start / BLOCK, scales.size()[0]);
        self.codes.narrow(0, first, count).copy_(&(levels.select(2, 0) * 16 + levels.select(2, 1)));
        self.scales.narrow(0, first, count).copy_(&scales);
    }

    /// The matrix in the model's number type, with one table look-up for every two weights.
    pub(crate) fn expand(&self) -> Tensor {
        let (kind, blocks) = (self.scales.kind(), self.scales.size()[0]);
        let matrix = Tensor::empty([blocks, BLOCK], (kind, self.scales.device()));
        let [parts, codes, scales] =
            [&matrix, &self.codes, &self.scales].map(|all| all.split(BLOCKS_AT_ONCE, 0));
        for ((part, codes), scales) in parts.iter().zip(codes).zip(scales) {
            let levels = self.pairs.index_select(0, &codes.view(-1).to_kind(Kind::Int));
            let _ = levels.view_dtype(kind).view([-1, BLOCK]).mul_out(part, &scales);
        }
        matrix.view([-1, self.columns])
    }
}
