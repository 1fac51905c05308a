//! Linear layers whose weights are packed once into the layout of the matrix product. libtorch
//! packs the weights again in every call, and for the few rows of a sampler's step the packing
//! takes longer than the product.

use crate::kernels::aligned::Aligned;
use crate::kernels::cpu::{Bf16, Kernels, WIDTH_STEP};
use crate::kernels::lanes::{Lanes, lane_offsets};
use crate::kernels::layout::{Paired, Strided, StridedMut, paired_index};
use crate::kernels::product::{ROW_STEP, multiply};
use crate::kernels::threads::parallel_for;

/// The number of outputs in a panel. A thread computes one panel at a time.
const PANEL: usize = 64;
/// The number of inputs whose weights stay in the L1 cache while all rows use them.
const DEPTH: usize = 192;
/// The number of rows whose fp32 sums are held at once.
const ROWS_AT_ONCE: usize = 64;

/// The packed weights of a linear layer.
pub struct Matrix {
    inputs: usize,
    outputs: usize,
    /// For each panel, `[inputs, PANEL]` in the [`Paired`] layout. Zeros pad the last panel.
    panels: Aligned<Bf16>,
}

impl Kernels {
    /// Packs `weights`, `[outputs, inputs]`. Both sizes must be multiples of [`WIDTH_STEP`].
    pub fn matrix(self, weights: &[Bf16], inputs: usize) -> Matrix {
        let outputs = weights.len() / inputs;
        assert!(inputs.is_multiple_of(WIDTH_STEP) && outputs.is_multiple_of(WIDTH_STEP));

        let mut panels = Aligned::zeros(outputs.next_multiple_of(PANEL) * inputs);
        let pieces = panels.chunks_mut(PANEL * inputs).zip(weights.chunks(PANEL * inputs));
        self.parallel_for(pieces, |(panel, panel_weights)| {
            for (output, row) in panel_weights.chunks(inputs).enumerate() {
                for (pair_index, pair) in row.chunks_exact(2).enumerate() {
                    let start = paired_index(2 * pair_index, output, PANEL);
                    panel[start..][..2].copy_from_slice(pair);
                }
            }
        });
        Matrix { inputs, outputs, panels }
    }

    /// Sets `out`, `[T, outputs]`, to `x @ matrix.T`, where `x` is `[T, inputs]`. A row's result
    /// does not depend on the other rows.
    pub fn apply(self, matrix: &Matrix, x: &[Bf16], out: &mut [Bf16]) {
        self.apply_onto(matrix, x, &[], out);
    }

    /// Like [`Kernels::apply`], but adds `onto`, `[T, outputs]`, unless it is empty. The sum is
    /// rounded to bf16 only once.
    pub fn apply_onto(self, matrix: &Matrix, x: &[Bf16], onto: &[Bf16], out: &mut [Bf16]) {
        let &Matrix { inputs, outputs, .. } = matrix;
        let rows = (x.len() / inputs).next_multiple_of(ROW_STEP);
        let mut padded_x = Aligned::zeros(rows * inputs);
        padded_x[..x.len()].copy_from_slice(x);

        // Each thread needs a contiguous result, so the results go to `[panels, rows, PANEL]`
        // first.
        let mut results = vec![0; rows * outputs.next_multiple_of(PANEL)];
        parallel_for!(self, results.chunks_mut(rows * PANEL).enumerate(), |(panel, results)| {
            matrix.apply_panel(panel, &padded_x, onto, results);
        });

        for (row, out_row) in out.chunks_mut(outputs).enumerate() {
            for (panel, out) in out_row.chunks_mut(PANEL).enumerate() {
                out.copy_from_slice(&results[(panel * rows + row) * PANEL..][..out.len()]);
            }
        }
    }
}

impl Matrix {
    pub fn outputs(&self) -> usize {
        self.outputs
    }

    /// Sets `results`, `[rows, PANEL]`, to one panel's columns of `x @ self.T + onto`. The rows of
    /// `x` must be padded to [`ROW_STEP`].
    #[inline(always)]
    fn apply_panel(&self, panel: usize, x: &[Bf16], onto: &[Bf16], results: &mut [Bf16]) {
        let &Self { inputs, outputs, .. } = self;
        let weights = &self.panels[panel * inputs * PANEL..][..inputs * PANEL];
        let mut onto_rows = onto.chunks(outputs).map(|row| &row[panel * PANEL..]);
        let mut sums = Aligned::<f32>::zeros(results.len().min(ROWS_AT_ONCE * PANEL));

        let batches = results.chunks_mut(ROWS_AT_ONCE * PANEL).zip(x.chunks(ROWS_AT_ONCE * inputs));
        for (results, x) in batches {
            sums.fill(0.0);
            for (row_sums, onto_row) in sums.chunks_mut(PANEL).zip(&mut onto_rows) {
                for i in lane_offsets(PANEL.min(onto_row.len())) {
                    Lanes::load_bf16(&onto_row[i..]).store(&mut row_sums[i..]);
                }
            }

            for (index, weights) in weights.chunks(DEPTH * PANEL).enumerate() {
                let out = StridedMut { data: &mut sums, stride: PANEL };
                let left = Strided { data: &x[index * DEPTH..], stride: inputs };
                let right = Paired { data: weights, width: PANEL };
                multiply::<true>(results.len() / PANEL, out, left, right);
            }

            for i in lane_offsets(results.len()) {
                Lanes::load(&sums[i..]).store_bf16(&mut results[i..]);
            }
        }
    }
}
