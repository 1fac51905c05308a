//! Weights that are laid out once for the product. libtorch does that anew in each call, which
//! for the few rows of a sampler's step takes longer than the product.

use crate::kernels::aligned::Aligned;
use crate::kernels::cpu::{Bf16, Kernels, WIDTH_STEP};
use crate::kernels::lanes::{Lanes, starts};
use crate::kernels::product::{Paired, ROW_STEP, multiply, paired_place};
use crate::kernels::threads::each;

/// The outputs that are computed together.
const PANEL: usize = 64;
/// The inputs whose weights stay in the nearest cache while all rows use them.
const DEPTH: usize = 192;
const ROWS_AT_ONCE: usize = 64;

pub struct Matrix {
    inputs: usize,
    outputs: usize,
    /// For each panel, `[inputs, PANEL]` in pairs.
    panels: Aligned<Bf16>,
}

impl Kernels {
    /// Lays out `[outputs, inputs]`.
    pub fn matrix(self, weights: &[Bf16], inputs: usize) -> Matrix {
        let outputs = weights.len() / inputs;
        assert!(inputs.is_multiple_of(WIDTH_STEP) && outputs.is_multiple_of(WIDTH_STEP));
        let mut panels = Aligned::zeros(outputs.next_multiple_of(PANEL) * inputs);
        self.each(
            panels.chunks_mut(PANEL * inputs).zip(weights.chunks(PANEL * inputs)),
            |(panel, weights)| {
                for (output, weights) in weights.chunks(inputs).enumerate() {
                    for (pair, weights) in weights.chunks_exact(2).enumerate() {
                        panel[paired_place(2 * pair, output, PANEL)..][..2]
                            .copy_from_slice(weights);
                    }
                }
            },
        );
        Matrix { inputs, outputs, panels }
    }

    /// Sets `out`, `[T, outputs]`, to the layer's result for `x`, `[T, inputs]`. A row's result
    /// does not depend on the other rows.
    pub fn apply(self, matrix: &Matrix, x: &[Bf16], out: &mut [Bf16]) {
        self.apply_onto(matrix, x, &[], out);
    }

    /// The same, plus `onto` unless that is empty. The sum is rounded once.
    pub fn apply_onto(self, matrix: &Matrix, x: &[Bf16], onto: &[Bf16], out: &mut [Bf16]) {
        let &Matrix { inputs, outputs, .. } = matrix;
        let rows = (x.len() / inputs).next_multiple_of(ROW_STEP);
        let mut padded = Aligned::zeros(rows * inputs);
        padded[..x.len()].copy_from_slice(x);
        let mut results = vec![0; rows * outputs.next_multiple_of(PANEL)];
        each!(
            self,
            results.chunks_mut(rows * PANEL).zip(matrix.panels.chunks(inputs * PANEL)).enumerate(),
            |(index, (results, panel))| {
                let mut onto = onto.chunks(outputs).map(|row| &row[index * PANEL..]);
                let mut sums = Aligned::zeros(ROWS_AT_ONCE.min(rows) * PANEL);
                for (results, x) in results
                    .chunks_mut(ROWS_AT_ONCE * PANEL)
                    .zip(padded.chunks(ROWS_AT_ONCE * inputs))
                {
                    sums.fill(0.0);
                    for (sums, onto) in sums.chunks_mut(PANEL).zip(&mut onto) {
                        for at in starts(PANEL.min(onto.len())) {
                            Lanes::widen(&onto[at..]).store(&mut sums[at..]);
                        }
                    }
                    for (stretch, numbers) in panel.chunks(DEPTH * PANEL).enumerate() {
                        let x = (&x[stretch * DEPTH..], inputs);
                        multiply::<true>(
                            results.len() / PANEL,
                            (&mut sums, PANEL),
                            x,
                            Paired { numbers, width: PANEL },
                        );
                    }
                    for at in starts(results.len()) {
                        Lanes::load(&sums[at..]).narrow(&mut results[at..]);
                    }
                }
            }
        );
        for (row, out) in out.chunks_mut(outputs).enumerate() {
            for (panel, out) in out.chunks_mut(PANEL).enumerate() {
                out.copy_from_slice(&results[(panel * rows + row) * PANEL..][..out.len()]);
            }
        }
    }
}

impl Matrix {
    pub fn outputs(&self) -> usize {
        self.outputs
    }
}
