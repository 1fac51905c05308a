//! Causal attention that never holds more than a tile of scores. The heads that share keys are
//! rows of one product.

use std::f32::consts::LOG2_E;

use crate::kernels::aligned::Aligned;
use crate::kernels::cpu::{Bf16, Kernels};
use crate::kernels::lanes::{Lanes, starts};
use crate::kernels::memory::{BLOCK, Memory};
use crate::kernels::product::{Paired, ROW_STEP, multiply};
use crate::kernels::threads::each;

const TILE_TOKENS: usize = 8;
/// The keys whose scores are held at once.
const SPAN: usize = 4 * BLOCK;

#[derive(Clone, Copy, Debug)]
pub struct Heads {
    /// Query heads, `H`.
    pub heads: usize,
    /// Key and value heads, `G`.
    pub groups: usize,
    /// The size of each, `D`.
    pub size: usize,
}

/// The last tokens of a sequence.
#[derive(Clone, Copy)]
pub struct Queries<'a> {
    pub tokens: usize,
    /// The whole sequence, with these.
    pub memory: &'a Memory,
}

/// Some tokens' heads of one group, as the rows of a matrix.
#[derive(Clone, Copy)]
pub(crate) struct Tile {
    pub(crate) shape: Heads,
    pub(crate) group: usize,
    pub(crate) tokens: usize,
    /// The place of the first in its sequence.
    pub(crate) first: usize,
}

/// Attention of some rows over some of their keys, before it is normalised.
pub(crate) struct Partial {
    /// `[rows, D]`: the weighted sums of the values.
    pub(crate) sums: Aligned<f32>,
    /// For each row, the largest exponent of 2, and the sum of the weights under it.
    pub(crate) state: Vec<(f32, f32)>,
}

impl Partial {
    #[inline(always)]
    pub(crate) fn new(rows: usize, size: usize) -> Self {
        Self { sums: Aligned::zeros(rows * size), state: vec![(f32::MIN, 0.0); rows] }
    }
}

impl Heads {
    /// What makes a dot product an exponent of 2.
    #[inline(always)]
    pub(crate) fn scale(&self) -> f32 {
        LOG2_E / (self.size as f32).sqrt()
    }
}

impl Tile {
    #[inline(always)]
    pub(crate) fn rows(&self) -> usize {
        self.tokens * (self.shape.heads / self.shape.groups)
    }

    #[inline(always)]
    pub(crate) fn padded_rows(&self) -> usize {
        self.rows().next_multiple_of(ROW_STEP)
    }

    /// A row's place among the tokens' `[T, H]`.
    #[inline(always)]
    pub(crate) fn head(&self, row: usize) -> usize {
        let shared = self.shape.heads / self.shape.groups;
        row / shared * self.shape.heads + self.group * shared + row % shared
    }

    /// How many keys a row sees.
    #[inline(always)]
    pub(crate) fn sight(&self, row: usize) -> usize {
        if row < self.rows() {
            self.first + row / (self.shape.heads / self.shape.groups) + 1
        } else {
            0
        }
    }

    /// Its rows of `[T, H, D]`.
    #[inline(always)]
    pub(crate) fn gather(&self, all: &[Bf16]) -> Aligned<Bf16> {
        let size = self.shape.size;
        let mut rows = Aligned::zeros(self.padded_rows() * size);
        for row in 0..self.rows() {
            rows[row * size..][..size].copy_from_slice(&all[self.head(row) * size..][..size]);
        }
        rows
    }
}

impl Kernels {
    /// Attends the `queries` of several sequences, `[T, H, D]` together, into `out`. `log_sums`
    /// gets `[T, H]`, from which the gradient finds the weights again.
    pub fn attend(
        self,
        shape: Heads,
        sequences: &[Queries],
        queries: &[Bf16],
        out: &mut [Bf16],
        log_sums: &mut [f32],
    ) {
        let width = shape.heads * shape.size;
        let (mut pieces, mut rest) = (Vec::new(), (queries, out, log_sums));
        for &Queries { tokens, memory } in sequences {
            for start in (0..tokens).step_by(TILE_TOKENS) {
                let count = TILE_TOKENS.min(tokens - start);
                let first = memory.tokens() - tokens + start;
                let tile = Tile { shape, group: 0, tokens: count, first };
                let (queries, out, log_sums);
                (queries, rest.0) = rest.0.split_at(count * width);
                (out, rest.1) = rest.1.split_at_mut(count * width);
                (log_sums, rest.2) = rest.2.split_at_mut(count * shape.heads);
                pieces.push((tile, memory, queries, out, log_sums));
            }
        }
        each!(self, pieces.into_iter(), |(tile, memory, queries, out, log_sums)| {
            for group in 0..shape.groups {
                attend_tile(Tile { group, ..tile }, memory, queries, out, log_sums);
            }
        });
    }
}

#[inline(always)]
fn attend_tile(
    tile: Tile,
    memory: &Memory,
    queries: &[Bf16],
    out: &mut [Bf16],
    log_sums: &mut [f32],
) {
    let (size, blocks) = (tile.shape.size, (tile.first + tile.tokens).div_ceil(BLOCK));
    let blocks: Vec<_> = (0..blocks).map(|block| memory.block(block, tile.group)).collect();
    let sights: Vec<usize> = (0..tile.rows()).map(|row| tile.sight(row)).collect();
    let Partial { sums, state } =
        attend_blocks(tile.shape, &tile.gather(queries), &sights, &blocks);
    for (row, &(peak, total)) in state.iter().enumerate().take(tile.rows()) {
        let head = tile.head(row);
        log_sums[head] = peak + total.log2();
        for at in starts(size) {
            (Lanes::load(&sums[row * size + at..]) / Lanes::all(total))
                .narrow(&mut out[head * size + at..]);
        }
    }
}

/// Each row of `queries`, which are padded to [`ROW_STEP`], sees as many keys as its sight says.
#[inline(always)]
pub(crate) fn attend_blocks(
    shape: Heads,
    queries: &[Bf16],
    sights: &[usize],
    blocks: &[(Paired, Paired)],
) -> Partial {
    let (rows, size, scale) = (queries.len() / shape.size, shape.size, shape.scale());
    let (mut scores, mut weights) = (Aligned::zeros(rows * SPAN), Aligned::zeros(rows * SPAN));
    let Partial { mut sums, mut state } = Partial::new(rows, size);

    for (start, blocks) in (0..).step_by(SPAN).zip(blocks.chunks(SPAN / BLOCK)) {
        for (block, &(keys, _)) in blocks.iter().enumerate() {
            multiply::<false>(rows, (&mut scores[block * BLOCK..], SPAN), (queries, size), keys);
        }
        for (row, ((peak, total), sight)) in state.iter_mut().zip(sights).enumerate() {
            let seen = sight.saturating_sub(start).min(SPAN);
            let (scores, weights) = (&scores[row * SPAN..], &mut weights[row * SPAN..][..SPAN]);
            let mut largest = Lanes::all(f32::MIN);
            for at in starts(seen) {
                largest = largest.max(Lanes::load(&scores[at..]).first(seen - at, f32::MIN));
            }
            let new_peak = peak.max(largest.largest() * scale);
            let mut added = Lanes::all(0.0);
            for at in starts(blocks.len() * BLOCK) {
                let exponent =
                    Lanes::load(&scores[at..]).mul_add(Lanes::all(scale), Lanes::all(-new_peak));
                let weight = exponent.exp2().first(seen.saturating_sub(at), 0.0);
                weight.narrow(&mut weights[at..]);
                added = added + weight;
            }
            if new_peak > *peak && start > 0 {
                let fading = (*peak - new_peak).exp2();
                *total *= fading;
                for sum in &mut sums[row * size..][..size] {
                    *sum *= fading;
                }
            }
            (*peak, *total) = (new_peak, *total + added.sum());
        }
        for (block, &(_, values)) in blocks.iter().enumerate() {
            multiply::<true>(rows, (&mut sums, size), (&weights[block * BLOCK..], SPAN), values);
        }
    }
    Partial { sums, state }
}
