//! NF4, the 4-bit format of QLoRA. Each block of 64 weights is divided by its largest magnitude,
//! and each weight becomes the nearest of 16 levels.
//!
//! A matrix is dequantised ("expanded") for each product, and the expanded copy is then freed. A
//! GPU multiplies a few rows without such a copy.

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use crate::upload::upload;

const BLOCK: i64 = Nf4::BLOCK;
/// Expanding works through this many blocks at a time, which bounds the memory of its indices.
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

/// A quantised matrix, stored as a flat list of blocks.
pub struct Nf4 {
    pub(crate) columns: i64,
    /// `[blocks, 32]` bytes. A byte holds two indices into [`LEVELS`], the first in its high half.
    pub(crate) codes: Tensor,
    /// `[blocks, 1]`: each block's largest magnitude, in the model's dtype.
    pub(crate) scales: Tensor,
    /// `[16]`: [`LEVELS`] in the model's dtype.
    pub(crate) levels: Tensor,
    /// `[256]`: the two levels that each byte stands for, reinterpreted as one wider integer.
    level_pairs: Tensor,
}

impl Nf4 {
    /// The number of weights that share a scale.
    pub const BLOCK: i64 = 64;

    /// Whether each row is a whole number of blocks.
    pub fn has_whole_blocks(&self) -> bool {
        self.columns % BLOCK == 0
    }

    /// Another handle to the same storage.
    pub fn shallow_clone(&self) -> Self {
        Self {
            columns: self.columns,
            codes: self.codes.shallow_clone(),
            scales: self.scales.shallow_clone(),
            levels: self.levels.shallow_clone(),
            level_pairs: self.level_pairs.shallow_clone(),
        }
    }

    /// Allocates an uninitialised matrix, for [`Nf4::fill`] to write. `rows * columns` must be a
    /// multiple of [`Nf4::BLOCK`].
    pub fn empty([rows, columns]: [i64; 2], (kind, device): (Kind, Device)) -> Result<Self> {
        let blocks = rows * columns / BLOCK;

        let levels_of_byte = |byte: usize| [LEVELS[byte >> 4], LEVELS[byte & 15]];
        let level_pairs: Vec<f32> = (0..256).flat_map(levels_of_byte).collect();
        let level_pairs = upload(&Tensor::from_slice(&level_pairs), device).to_kind(kind); // [512]
        let pair_kind = if kind == Kind::Float { Kind::Int64 } else { Kind::Int };

        Ok(Self {
            columns,
            codes: Tensor::f_empty([blocks, BLOCK / 2], (Kind::Uint8, device))?,
            scales: Tensor::f_empty([blocks, 1], (kind, device))?,
            levels: upload(&Tensor::from_slice(&LEVELS), device).to_kind(kind),
            level_pairs: level_pairs.view_dtype(pair_kind),
        })
    }

    /// Quantises `weights`, which must be whole blocks, into the flattened matrix from index
    /// `start` on.
    pub fn fill(&mut self, start: i64, weights: &Tensor) {
        let blocks = weights.to(self.codes.device()).to_kind(Kind::Float).view([-1, BLOCK]);
        let scales = blocks.abs().amax(1, true); // [blocks, 1]

        // The midpoints between neighbouring levels are the borders of each level's bucket.
        let borders: Vec<f32> = LEVELS.windows(2).map(|pair| (pair[0] + pair[1]) / 2.0).collect();
        let borders = upload(&Tensor::from_slice(&borders), blocks.device());
        let indices = (blocks / scales.clamp_min(1e-30)).bucketize(&borders, true, false);
        let pairs = indices.to_kind(Kind::Uint8).view([-1, BLOCK / 2, 2]); // [blocks, 32, 2]

        let first_block = start / BLOCK;
        let count = scales.size()[0];
        let mut codes = self.codes.narrow(0, first_block, count);
        codes.copy_(&(pairs.select(2, 0) * 16 + pairs.select(2, 1)));
        self.scales.narrow(0, first_block, count).copy_(&scales);
    }

    /// Dequantises to `[rows, columns]` in the model's dtype, with one table look-up for every two
    /// weights.
    pub(crate) fn expand(&self) -> Tensor {
        let kind = self.scales.kind();
        let blocks = self.scales.size()[0];
        let matrix = Tensor::empty([blocks, BLOCK], (kind, self.scales.device()));

        let out_chunks = matrix.split(BLOCKS_AT_ONCE, 0);
        let code_chunks = self.codes.split(BLOCKS_AT_ONCE, 0);
        let scale_chunks = self.scales.split(BLOCKS_AT_ONCE, 0);
        for ((out, codes), scales) in out_chunks.iter().zip(code_chunks).zip(scale_chunks) {
            let pairs = self.level_pairs.index_select(0, &codes.view(-1).to_kind(Kind::Int));
            let levels = pairs.view_dtype(kind).view([-1, BLOCK]);
            let _ = levels.mul_out(out, &scales);
        }
        matrix.view([-1, self.columns])
    }
}
