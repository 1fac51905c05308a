//! The one matrix product that all bf16 kernels use. Its factors are bf16, and its result is fp32.

#[cfg(target_arch = "x86_64")]
use crate::kernels::amx::{Amx, TILE_DEPTH};
use crate::kernels::lanes::{LANES, Lanes};
use crate::kernels::layout::{Paired, Strided, StridedMut};

/// The number of rows in a product must be a multiple of this.
pub(crate) const ROW_STEP: usize = 4;

/// Sets `out`, `[rows, width]`, to `left @ right`, where `left` is `[rows, depth]` and `right` is
/// `[depth, width]`. With `ADD`, the product is added to `out` instead.
///
/// The product runs on AMX if the CPU has it and the depth allows, and otherwise on AVX-512.
#[inline(always)]
pub(crate) fn multiply<const ADD: bool>(
    rows: usize,
    out: StridedMut,
    left: Strided,
    right: Paired,
) {
    #[cfg(target_arch = "x86_64")]
    if let Some(amx) = Amx::detect()
        && right.data.len().is_multiple_of(TILE_DEPTH * right.width)
    {
        return amx.multiply::<ADD>(rows, out, left, right);
    }

    for row in (0..rows).step_by(ROW_STEP) {
        let left_rows = Strided { data: &left.data[row * left.stride..], stride: left.stride };
        let mut column = 0;
        while column < right.width {
            let start = row * out.stride + column;
            let out_tile = StridedMut { data: &mut out.data[start..], stride: out.stride };
            // The width is a multiple of two vectors, so two vectors are all that can be left over.
            if right.width - column >= 4 * LANES {
                multiply_tile::<ADD, 4>(out_tile, left_rows, right, column);
            } else {
                multiply_tile::<ADD, 2>(out_tile, left_rows, right, column);
            }
            column += 4 * LANES;
        }
    }
}

/// Computes [`ROW_STEP`] rows by `VECTORS * LANES` columns of the result, from `first_column` of
/// `right` on. The sums stay in registers over the whole depth.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "the loops must unroll")]
fn multiply_tile<const ADD: bool, const VECTORS: usize>(
    out: StridedMut,
    left: Strided,
    right: Paired,
    first_column: usize,
) {
    let pairs = right.data.len() / (2 * right.width); // depth / 2
    assert!(first_column + VECTORS * LANES <= right.width);
    assert!((ROW_STEP - 1) * left.stride + 2 * pairs <= left.data.len());

    let mut sums = [[Lanes::splat(0.0); VECTORS]; ROW_STEP];
    if ADD {
        for row in 0..ROW_STEP {
            for vector in 0..VECTORS {
                sums[row][vector] = Lanes::load(&out.data[row * out.stride + vector * LANES..]);
            }
        }
    }

    for pair in 0..pairs {
        let mut right_pairs = [Lanes::splat(0.0); VECTORS];
        for vector in 0..VECTORS {
            let index = 2 * (pair * right.width + first_column + vector * LANES);
            // SAFETY: by the first assertion, the sixteen pairs lie inside `right`.
            right_pairs[vector] = unsafe { Lanes::load_pairs(right.data.as_ptr().add(index)) };
        }
        for row in 0..ROW_STEP {
            let index = row * left.stride + 2 * pair;
            // SAFETY: by the second assertion, the pair lies inside `left`.
            let left_pair = unsafe { Lanes::splat_pair(left.data.as_ptr().add(index)) };
            for vector in 0..VECTORS {
                sums[row][vector] =
                    sums[row][vector].add_dot_products(right_pairs[vector], left_pair);
            }
        }
    }

    for row in 0..ROW_STEP {
        for vector in 0..VECTORS {
            sums[row][vector].store(&mut out.data[row * out.stride + vector * LANES..]);
        }
    }
}
