//! A sampler's step in fp32, for CPUs with AVX2. MKL copies the weights for each product, which
//! for a few rows takes several times as long as reading them. These read them once, in place.

use std::array::from_fn;
use std::f32::consts::LOG2_E;

use crate::kernels::attention::Partial;
use crate::kernels::cpu::WIDTH_STEP;
use crate::kernels::threads::in_parallel;

const LANES: usize = 8;
/// Three rows by four outputs fill twelve of the sixteen registers.
const ROWS: usize = 3;
const OUTPUTS: usize = 4;
/// The outputs that a thread takes at a time.
const PANEL: usize = 64;

type Lanes = [f32; LANES];

/// Proof that this CPU can run the fp32 kernels. Widths must be multiples of [`WIDTH_STEP`].
#[derive(Clone, Copy, Debug)]
pub struct Fp32Kernels(());

impl Fp32Kernels {
    /// `None` on a CPU without the instructions.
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

    /// Sets `out`, `[T, outputs]`, to `x`, `[T, inputs]`, times the transpose of `weights`.
    /// A row's result does not depend on the other rows.
    pub fn apply(self, weights: &[f32], inputs: usize, x: &[f32], out: &mut [f32]) {
        let (rows, outputs) = (x.len() / inputs, weights.len() / inputs);
        let mut panels = vec![0.0; out.len()];
        let pieces = panels.chunks_mut(rows * PANEL).zip(weights.chunks(PANEL * inputs));
        // SAFETY: `self` is the proof that the CPU has the instructions.
        in_parallel(pieces, |(panel, weights)| unsafe { dots(x, weights, inputs, panel) });
        for (first, panel) in (0..).step_by(PANEL).zip(panels.chunks(rows * PANEL)) {
            for (out, row) in out.chunks_mut(outputs).zip(panel.chunks(panel.len() / rows)) {
                out[first..][..row.len()].copy_from_slice(row);
            }
        }
    }

    /// Each row of `queries` sees as many keys as its sight says, of blocks of keys and values
    /// that are `[count, size]` each.
    pub(crate) fn attend_blocks<'a>(
        self,
        size: usize,
        queries: &[f32],
        sights: &[usize],
        blocks: impl Iterator<Item = [&'a [f32]; 2]>,
    ) -> Partial {
        let (mut partial, mut start) = (Partial::new(sights.len(), size), 0);
        for block in blocks {
            let seen = sights.iter().map(|sight| sight.saturating_sub(start));
            // SAFETY: as above.
            unsafe { attend_block(size, queries, seen, block, &mut partial) };
            start += block[0].len() / size;
        }
        partial
    }
}

#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,fma"))]
unsafe fn attend_block(
    size: usize,
    queries: &[f32],
    sights: impl Iterator<Item = usize>,
    [keys, values]: [&[f32]; 2],
    Partial { sums, state }: &mut Partial,
) {
    let (count, scale) = (keys.len() / size, LOG2_E / (size as f32).sqrt());
    let mut scores = vec![0.0; queries.len() / size * count];
    // SAFETY: it needs the instructions that this function has.
    unsafe { dots(queries, keys, size, &mut scores) };
    let rows = scores.chunks_mut(count).zip(sights).zip(sums.chunks_mut(size).zip(state));
    for ((scores, sight), (sums, (peak, total))) in rows {
        let scores = &mut scores[..sight.min(count)];
        let highest = scores.iter().fold(*peak, |a, &b| if b * scale > a { b * scale } else { a });
        scores.iter_mut().for_each(|score| *score = (*score * scale - highest).exp2());
        let fading = (*peak - highest).exp2();
        (*peak, *total) = (highest, *total * fading + scores.iter().sum::<f32>());
        for (part, out) in sums.as_chunks_mut::<WIDTH_STEP>().0.iter_mut().enumerate() {
            let mut sums: [f32; WIDTH_STEP] = from_fn(|at| out[at] * fading);
            for (score, row) in scores.iter().zip(values.chunks_exact(size)) {
                let row: &[f32; WIDTH_STEP] = &row.as_chunks().0[part];
                sums = from_fn(|at| score.mul_add(row[at], sums[at]));
            }
            *out = sums;
        }
    }
}

/// Sets `out`, `[rows of a, rows of b]`, to the dot products of rows of that width.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma")]
unsafe fn dots(a: &[f32], b: &[f32], width: usize, out: &mut [f32]) {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    // SAFETY: both types are eight numbers.
    let load = |lanes: Lanes| unsafe { transmute::<Lanes, __m256>(lanes) };
    let (count, tiles) = (b.len() / width, (a.len() / width).div_ceil(ROWS));
    // The next rows of `b` come from memory while these are used, a share in each step.
    let stride = (OUTPUTS * LANES).div_ceil(tiles);
    for (first, b) in (0..).step_by(OUTPUTS).zip(b.chunks(OUTPUTS * width)) {
        let (mut ahead, b) = (b.as_ptr_range().end, rows_of::<OUTPUTS>(b, width));
        for (a, out) in a.chunks(ROWS * width).zip(out.chunks_mut(ROWS * count)) {
            let a = rows_of::<ROWS>(a, width);
            let mut sums = [[_mm256_setzero_ps(); OUTPUTS]; ROWS];
            for step in 0..width / LANES {
                _mm_prefetch::<_MM_HINT_T0>(ahead.cast());
                ahead = ahead.wrapping_add(stride);
                // SAFETY: every row has `width` numbers.
                let at = |row: &[Lanes]| load(unsafe { *row.get_unchecked(step) });
                let own = [at(a[0]), at(a[1]), at(a[2])];
                for output in 0..OUTPUTS {
                    let other = at(b[output]);
                    for row in 0..ROWS {
                        sums[row][output] = _mm256_fmadd_ps(own[row], other, sums[row][output]);
                    }
                }
            }
            for (out, [p, q, r, s]) in out.chunks_mut(count).zip(sums) {
                let halves = _mm256_hadd_ps(_mm256_hadd_ps(p, q), _mm256_hadd_ps(r, s));
                // SAFETY: as for `load`.
                let halves = unsafe { transmute::<__m256, Lanes>(halves) };
                for (at, out) in out[first..].iter_mut().take(OUTPUTS).enumerate() {
                    *out = halves[at] + halves[at + OUTPUTS];
                }
            }
        }
    }
}

#[cfg(not(target_arch = "x86_64"))]
unsafe fn dots(_: &[f32], _: &[f32], _: usize, _: &mut [f32]) {
    unreachable!("there are no kernels for this CPU");
}

/// The last row stands in for any that are missing.
#[inline(always)]
fn rows_of<const N: usize>(numbers: &[f32], width: usize) -> [&[Lanes]; N] {
    from_fn(|row| numbers[(row * width).min(numbers.len() - width)..][..width].as_chunks().0)
}
