//! The one matrix product that all kernels use: bf16 in, fp32 out.

#[cfg(target_arch = "x86_64")]
use crate::kernels::amx::{Amx, TILE_DEPTH};
use crate::kernels::cpu::Bf16;
use crate::kernels::lanes::{LANES, Lanes};

/// The number of rows must be a multiple of this.
pub(crate) const ROW_STEP: usize = 4;

/// `[depth, width]`, in which each two rows are interleaved: `[depth / 2, width, 2]`.
#[derive(Clone, Copy)]
pub(crate) struct Paired<'a> {
    pub(crate) numbers: &'a [Bf16],
    pub(crate) width: usize,
}

#[inline(always)]
pub(crate) fn paired_place(row: usize, column: usize, width: usize) -> usize {
    (row / 2 * width + column) * 2 + row % 2
}

/// Sets `out` to `left` times `right`, or with `ADD` adds that. Each comes with the distance from
/// one of its rows to the next.
#[inline(always)]
pub(crate) fn multiply<const ADD: bool>(
    rows: usize,
    (out, out_stride): (&mut [f32], usize),
    (left, left_stride): (&[Bf16], usize),
    right: Paired,
) {
    #[cfg(target_arch = "x86_64")]
    if let Some(amx) = Amx::detect()
        && right.numbers.len().is_multiple_of(TILE_DEPTH * right.width)
    {
        let right = (right.numbers, right.width);
        return amx.multiply::<ADD>(rows, (out, out_stride), (left, left_stride), right);
    }
    for row in (0..rows).step_by(ROW_STEP) {
        let (left, mut column) = (&left[row * left_stride..], 0);
        while column < right.width {
            let out = (&mut out[row * out_stride + column..], out_stride);
            if right.width - column >= 4 * LANES {
                tile::<ADD, 4>(out, (left, left_stride), right, column);
            } else {
                tile::<ADD, 2>(out, (left, left_stride), right, column);
            }
            column += 4 * LANES;
        }
    }
}

/// Four rows by `RUNS` runs of sixteen columns, which stay in registers throughout.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "the loops must unroll")]
fn tile<const ADD: bool, const RUNS: usize>(
    (out, out_stride): (&mut [f32], usize),
    (left, left_stride): (&[Bf16], usize),
    right: Paired,
    column: usize,
) {
    let pairs = right.numbers.len() / (2 * right.width);
    assert!(
        column + RUNS * LANES <= right.width
            && (ROW_STEP - 1) * left_stride + 2 * pairs <= left.len()
    );
    let mut sums = [[Lanes::all(0.0); RUNS]; ROW_STEP];
    for row in 0..if ADD { ROW_STEP } else { 0 } {
        for run in 0..RUNS {
            sums[row][run] = Lanes::load(&out[row * out_stride + run * LANES..]);
        }
    }
    for pair in 0..pairs {
        let mut columns = [Lanes::all(0.0); RUNS];
        for run in 0..RUNS {
            let place = 2 * (pair * right.width + column + run * LANES);
            // SAFETY: within `right`, by the assertion above.
            columns[run] = unsafe { Lanes::pairs(right.numbers.as_ptr().add(place)) };
        }
        for row in 0..ROW_STEP {
            // SAFETY: within `left`, by the assertion above.
            let factor =
                unsafe { Lanes::one_pair(left.as_ptr().add(row * left_stride + 2 * pair)) };
            for run in 0..RUNS {
                sums[row][run] = sums[row][run].add_products(columns[run], factor);
            }
        }
    }
    for row in 0..ROW_STEP {
        for run in 0..RUNS {
            sums[row][run].store(&mut out[row * out_stride + run * LANES..]);
        }
    }
}
