//! The matrix product and the attention of a sampler's step in fp32, for CPUs with AVX2.
//!
//! MKL copies the weights for each product. For a few rows, the copy takes several times as long as
//! reading the weights does. These kernels read the weights once, in place.

use std::array::from_fn;
use std::f32::consts::LOG2_E;

use crate::kernels::attention::Partial;
use crate::kernels::cpu::WIDTH_STEP;
use crate::kernels::threads::in_parallel;

/// The `f32`s in an AVX2 register.
const LANES: usize = 8;
/// The product works on tiles of `ROWS` by `OUTPUTS` sums, which fill twelve of the sixteen
/// registers.
const ROWS: usize = 3;
const OUTPUTS: usize = 4;
/// The number of outputs that a thread takes at a time.
const PANEL: usize = 64;

type Lanes = [f32; LANES];

/// Proof that this CPU can run the fp32 kernels. Widths must be multiples of [`WIDTH_STEP`].
#[derive(Clone, Copy, Debug)]
pub struct Fp32Kernels(());

impl Fp32Kernels {
    /// Returns `None` on a CPU without the instructions.
    pub fn detect() -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            return Some(Self(()));
        }
        None
    }

    /// Whether MKL has wider instructions on this CPU than these kernels use.
    pub fn is_outdone(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        return is_x86_feature_detected!("avx512f");
        #[cfg(not(target_arch = "x86_64"))]
        false
    }

    /// Sets `out`, `[T, outputs]`, to `x @ weights.T`, where `x` is `[T, inputs]` and `weights` is
    /// `[outputs, inputs]`. A row's result does not depend on the other rows.
    pub fn apply(self, weights: &[f32], inputs: usize, x: &[f32], out: &mut [f32]) {
        let rows = x.len() / inputs;
        let outputs = weights.len() / inputs;

        // Each thread needs a contiguous result, so the results go to `[panels, T, PANEL]` first.
        // The last panel may be narrower.
        let mut panels = vec![0.0; out.len()];
        let pieces = panels.chunks_mut(rows * PANEL).zip(weights.chunks(PANEL * inputs));
        // SAFETY: `self` is the proof that the CPU has the instructions.
        in_parallel(pieces, |(panel, weights)| unsafe { dot_products(x, weights, inputs, panel) });

        for (panel_index, panel) in panels.chunks(rows * PANEL).enumerate() {
            let panel_width = panel.len() / rows;
            for (out_row, panel_row) in out.chunks_mut(outputs).zip(panel.chunks(panel_width)) {
                out_row[panel_index * PANEL..][..panel_width].copy_from_slice(panel_row);
            }
        }
    }

    /// Attends `queries`, `[rows, D]`, to blocks of keys and values that are `[count, D]` each. Row
    /// `i` sees only the first `visible_keys[i]` keys.
    pub(crate) fn attend_blocks<'a>(
        self,
        head_size: usize,
        queries: &[f32],
        visible_keys: &[usize],
        blocks: impl Iterator<Item = [&'a [f32]; 2]>,
    ) -> Partial {
        let mut partial = Partial::new(visible_keys.len(), head_size);
        let mut first_key = 0;
        for [keys, values] in blocks {
            let visible_here = visible_keys.iter().map(|visible| visible.saturating_sub(first_key));
            // SAFETY: `self` is the proof that the CPU has the instructions.
            unsafe { attend_block(head_size, queries, visible_here, keys, values, &mut partial) };
            first_key += keys.len() / head_size;
        }
        partial
    }
}

/// One step of the online softmax: adds one block of keys and values to `partial`.
///
/// # Safety
/// The CPU must have AVX2 and FMA.
#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,fma"))]
unsafe fn attend_block(
    head_size: usize,
    queries: &[f32],
    visible_keys: impl Iterator<Item = usize>,
    keys: &[f32],
    values: &[f32],
    partial: &mut Partial,
) {
    let key_count = keys.len() / head_size;
    let scale = LOG2_E / (head_size as f32).sqrt();
    let mut scores = vec![0.0; queries.len() / head_size * key_count]; // [rows, key_count]
    // SAFETY: `dot_products` needs the same instructions as this function.
    unsafe { dot_products(queries, keys, head_size, &mut scores) };

    let score_rows = scores.chunks_mut(key_count).zip(visible_keys);
    let partial_rows = partial.sums.chunks_mut(head_size).zip(&mut partial.states);
    for ((scores, visible), (row_sums, state)) in score_rows.zip(partial_rows) {
        let scores = &mut scores[..visible.min(key_count)];
        let mut new_max = state.max;
        for &score in scores.iter() {
            if score * scale > new_max {
                new_max = score * scale;
            }
        }

        // The scores become softmax weights in place.
        let weights = scores;
        for weight in weights.iter_mut() {
            *weight = (*weight * scale - new_max).exp2();
        }
        let rescale = (state.max - new_max).exp2();
        state.total = state.total * rescale + weights.iter().sum::<f32>();
        state.max = new_max;

        // The row is summed in chunks, each of which stays in registers over all the values.
        for (chunk, out) in row_sums.as_chunks_mut::<WIDTH_STEP>().0.iter_mut().enumerate() {
            let mut sums: [f32; WIDTH_STEP] = from_fn(|i| out[i] * rescale);
            for (weight, value) in weights.iter().zip(values.chunks_exact(head_size)) {
                let value: &[f32; WIDTH_STEP] = &value.as_chunks().0[chunk];
                sums = from_fn(|i| weight.mul_add(value[i], sums[i]));
            }
            *out = sums;
        }
    }
}

/// Sets `out`, `[m, n]`, to `left @ right.T`, where `left` is `[m, width]` and `right` is
/// `[n, width]`.
///
/// # Safety
/// The CPU must have AVX2 and FMA.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma")]
unsafe fn dot_products(left: &[f32], right: &[f32], width: usize, out: &mut [f32]) {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    // SAFETY: both types are eight `f32`s.
    let to_register = |lanes: Lanes| unsafe { transmute::<Lanes, __m256>(lanes) };
    let out_width = right.len() / width;
    // While some rows of `right` are in use, each step prefetches a share of the next rows.
    let left_tiles = (left.len() / width).div_ceil(ROWS);
    let prefetch_stride = (OUTPUTS * LANES).div_ceil(left_tiles);

    for (first_output, right) in (0..).step_by(OUTPUTS).zip(right.chunks(OUTPUTS * width)) {
        let mut prefetch = right.as_ptr_range().end;
        let right_rows = rows_of::<OUTPUTS>(right, width);

        for (left, out) in left.chunks(ROWS * width).zip(out.chunks_mut(ROWS * out_width)) {
            let left_rows = rows_of::<ROWS>(left, width);
            let mut sums = [[_mm256_setzero_ps(); OUTPUTS]; ROWS];
            for step in 0..width / LANES {
                _mm_prefetch::<_MM_HINT_T0>(prefetch.cast());
                prefetch = prefetch.wrapping_add(prefetch_stride);
                // SAFETY: every row has `width / LANES` groups of lanes.
                let load = |row: &[Lanes]| to_register(unsafe { *row.get_unchecked(step) });
                let lefts = [load(left_rows[0]), load(left_rows[1]), load(left_rows[2])];
                for output in 0..OUTPUTS {
                    let right = load(right_rows[output]);
                    for row in 0..ROWS {
                        sums[row][output] = _mm256_fmadd_ps(lefts[row], right, sums[row][output]);
                    }
                }
            }

            // Sum each register's lanes. Two horizontal adds leave half of output `i` in lane `i`,
            // and the other half in lane `i + OUTPUTS`.
            for (out_row, [a, b, c, d]) in out.chunks_mut(out_width).zip(sums) {
                let halves = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
                // SAFETY: both types are eight `f32`s.
                let halves = unsafe { transmute::<__m256, Lanes>(halves) };
                for (i, out) in out_row[first_output..].iter_mut().take(OUTPUTS).enumerate() {
                    *out = halves[i] + halves[i + OUTPUTS];
                }
            }
        }
    }
}

#[cfg(not(target_arch = "x86_64"))]
unsafe fn dot_products(_: &[f32], _: &[f32], _: usize, _: &mut [f32]) {
    unreachable!("there are no kernels for this CPU");
}

/// The first `N` rows of a matrix. If the matrix has fewer rows, its last row is repeated.
#[inline(always)]
fn rows_of<const N: usize>(matrix: &[f32], width: usize) -> [&[Lanes]; N] {
    from_fn(|row| {
        let start = (row * width).min(matrix.len() - width);
        matrix[start..][..width].as_chunks().0
    })
}
