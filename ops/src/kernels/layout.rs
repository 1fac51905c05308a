//! The memory layouts of the factors and the result of a matrix product.

use crate::kernels::cpu::Bf16;

/// A left factor: a row-major bf16 matrix whose rows start `stride` elements apart.
#[derive(Clone, Copy)]
pub(crate) struct Strided<'a> {
    pub(crate) data: &'a [Bf16],
    pub(crate) stride: usize,
}

/// A result: a row-major fp32 matrix whose rows start `stride` elements apart.
pub(crate) struct StridedMut<'a> {
    pub(crate) data: &'a mut [f32],
    pub(crate) stride: usize,
}

/// A right factor: a `[depth, width]` matrix stored as `[depth / 2, width, 2]`, so that every two
/// rows are interleaved. The CPU's bf16 instructions take dot products of such pairs.
#[derive(Clone, Copy)]
pub(crate) struct Paired<'a> {
    pub(crate) data: &'a [Bf16],
    pub(crate) width: usize,
}

/// The index of an element in the data of a [`Paired`] matrix.
#[inline(always)]
pub(crate) fn paired_index(row: usize, column: usize, width: usize) -> usize {
    (row / 2 * width + column) * 2 + row % 2
}
