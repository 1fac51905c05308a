//! The gradient of [`Kernels::attend`] for one sequence. Its weights are computed again, a block
//! at a time, so memory is linear in the length.

use crate::kernels::aligned::Aligned;
use crate::kernels::attention::{Heads, Tile};
use crate::kernels::cpu::{Bf16, Kernels};
use crate::kernels::lanes::{LANES, Lanes, starts};
use crate::kernels::memory::{BLOCK, Memory};
use crate::kernels::product::{Paired, ROW_STEP, multiply};
use crate::kernels::threads::{each, thread_count};

const TILE_TOKENS: usize = 32;
/// Each worker sums the keys' and values' gradients by itself, which takes memory.
const MOST_WORKERS: usize = 16;

/// What went into attention and came out. The queries are the last `T` of `K` tokens.
#[derive(Clone, Copy)]
pub struct Attended<'a> {
    /// `[T, H, D]`
    pub queries: &'a [Bf16],
    /// `[K, G, D]`
    pub keys: &'a [Bf16],
    /// `[K, G, D]`
    pub values: &'a [Bf16],
    /// `[T, H, D]`
    pub out: &'a [Bf16],
    /// `[T, H]`
    pub log_sums: &'a [f32],
}

/// Buffers for the gradients, shaped as the inputs.
pub struct AttentionGradient<'a> {
    pub queries: &'a mut [Bf16],
    pub keys: &'a mut [Bf16],
    pub values: &'a mut [Bf16],
}

/// One sequence, with its keys and values each in both layouts.
struct Sequence<'a> {
    attended: Attended<'a>,
    upstream: &'a [Bf16],
    plain: Memory,
    swapped: Memory,
    earlier: usize,
}

impl Kernels {
    /// `upstream` is the gradient of `attended.out`. The same number of threads gives the same bits.
    pub fn attention_gradient(
        self,
        shape: Heads,
        attended: Attended,
        upstream: &[Bf16],
        gradient: AttentionGradient,
    ) {
        let Heads { heads, groups, size } = shape;
        let [mut plain, mut swapped] = [(); 2].map(|()| Memory::new(groups, size));
        let Attended { keys, values, .. } = attended;
        let layouts = [(&mut plain, keys, values), (&mut swapped, values, keys)];
        self.each(layouts.into_iter(), |(memory, first, second)| memory.extend(first, second));
        let (keys, earlier) = (plain.tokens(), plain.tokens() - attended.log_sums.len() / heads);
        let sequence = Sequence { attended, upstream, plain, swapped, earlier };

        // `[blocks, G, 2, D, BLOCK]`: the keys' and the values' gradients, transposed.
        let per_block = groups * 2 * size * BLOCK;
        let tiles = gradient.queries.chunks_mut(TILE_TOKENS * heads * size);
        let new_worker = |_| (Vec::new(), Aligned::<f32>::zeros(keys.div_ceil(BLOCK) * per_block));
        let mut workers: Vec<_> =
            (0..thread_count().min(MOST_WORKERS).min(tiles.len())).map(new_worker).collect();
        let count = workers.len();
        for (index, tile) in tiles.enumerate() {
            workers[index % count].0.push((index * TILE_TOKENS, tile));
        }
        each!(self, workers.iter_mut(), |(tiles, sums)| {
            for group in 0..groups {
                for (start, out) in tiles.iter_mut() {
                    let tokens = out.len() / (heads * size);
                    let tile = Tile { shape, group, tokens, first: earlier + *start };
                    sequence.tile_gradient(tile, out, sums);
                }
            }
        });

        let width = BLOCK * groups * size;
        let blocks = gradient.keys.chunks_mut(width).zip(gradient.values.chunks_mut(width));
        each!(self, blocks.enumerate(), |(block, (keys, values))| {
            let mut rounded = vec![0; per_block];
            for at in starts(per_block) {
                let mut sum = Lanes::all(0.0);
                for (_, sums) in &workers {
                    sum = sum + Lanes::load(&sums[block * per_block + at..]);
                }
                sum.narrow(&mut rounded[at..]);
            }
            for (half, out) in [keys, values].into_iter().enumerate() {
                for (head, out) in out.chunks_mut(size).enumerate() {
                    let column =
                        &rounded[(head % groups * 2 + half) * size * BLOCK + head / groups..];
                    out.iter_mut()
                        .zip(column.iter().step_by(BLOCK))
                        .for_each(|(out, number)| *out = *number);
                }
            }
        });
    }
}

impl Sequence<'_> {
    #[inline(always)]
    fn tile_gradient(&self, tile: Tile, out: &mut [Bf16], sums: &mut [f32]) {
        let Heads { heads, groups, size } = tile.shape;
        let (rows, first_head) = (tile.padded_rows(), (tile.first - self.earlier) * heads);
        let queries = tile.gather(&self.attended.queries[first_head * size..]);
        let upstream = tile.gather(&self.upstream[first_head * size..]);
        let (queries_across, upstream_across) =
            (transposed(&queries, size), transposed(&upstream, size));
        // For each row: how many keys it sees, its log-sum, and `sum(grad_out * out)`.
        let mut facts = vec![(0, 0.0, 0.0); rows];
        for (row, facts) in facts.iter_mut().enumerate().take(tile.rows()) {
            let (head, mut mean) = (first_head + tile.head(row), Lanes::all(0.0));
            for at in starts(size) {
                let out = Lanes::widen(&self.attended.out[head * size + at..]);
                mean = out.mul_add(Lanes::widen(&upstream[row * size + at..]), mean);
            }
            *facts = (tile.sight(row), self.attended.log_sums[head], mean.sum());
        }

        let (scale, shrink) =
            (Lanes::all(tile.shape.scale()), Lanes::all((size as f32).sqrt().recip()));
        let [mut scores, mut grad_weights] = [ROW_STEP * BLOCK; 2].map(Aligned::zeros);
        let mut grad_scores = Aligned::zeros(rows * BLOCK);
        let [mut paired_weights, mut paired_scores] = [rows * BLOCK; 2].map(Aligned::zeros);
        let mut grad_queries = Aligned::zeros(rows * size);
        for block in 0..(tile.first + tile.tokens).div_ceil(BLOCK) {
            let (keys_across, _) = self.plain.block(block, tile.group);
            let (values_across, keys) = self.swapped.block(block, tile.group);
            for strip in (0..rows).step_by(ROW_STEP) {
                let [queries, upstream] =
                    [(&queries[strip * size..], size), (&upstream[strip * size..], size)];
                multiply::<false>(ROW_STEP, (&mut scores, BLOCK), queries, keys_across);
                multiply::<false>(ROW_STEP, (&mut grad_weights, BLOCK), upstream, values_across);
                for (pair, at) in (0..2 * BLOCK / LANES).map(|n| (n / 4 * 2, n % 4 * LANES)) {
                    let mut both = [(Lanes::all(0.0), Lanes::all(0.0)); 2];
                    for (row, (weight, grad_score)) in (pair..).zip(&mut both) {
                        let (sight, log_sum, mean) = facts[strip + row];
                        let exponent = Lanes::load(&scores[row * BLOCK + at..])
                            .mul_add(scale, Lanes::all(-log_sum));
                        *weight =
                            exponent.exp2().first(sight.saturating_sub(block * BLOCK + at), 0.0);
                        *grad_score = *weight
                            * shrink
                            * (Lanes::load(&grad_weights[row * BLOCK + at..]) - Lanes::all(mean));
                        grad_score.narrow(&mut grad_scores[(strip + row) * BLOCK + at..]);
                    }
                    let place = (strip + pair) * BLOCK + 2 * at;
                    both[0].0.narrow_in_pairs(both[1].0, &mut paired_weights[place..]);
                    both[0].1.narrow_in_pairs(both[1].1, &mut paired_scores[place..]);
                }
            }
            multiply::<true>(rows, (&mut grad_queries, size), (&grad_scores, BLOCK), keys);
            let (grad_keys, grad_values) =
                sums[(block * groups + tile.group) * 2 * size * BLOCK..].split_at_mut(size * BLOCK);
            let by_block = |numbers| Paired { numbers, width: BLOCK };
            let (scores, weights) = (by_block(&paired_scores), by_block(&paired_weights));
            multiply::<true>(size, (grad_keys, BLOCK), (&queries_across, rows), scores);
            multiply::<true>(size, (grad_values, BLOCK), (&upstream_across, rows), weights);
        }
        for row in 0..tile.rows() {
            for at in starts(size) {
                Lanes::load(&grad_queries[row * size + at..])
                    .narrow(&mut out[tile.head(row) * size + at..]);
            }
        }
    }
}

fn transposed(matrix: &[Bf16], columns: usize) -> Vec<Bf16> {
    let rows = matrix.len() / columns;
    let mut across = vec![0; matrix.len()];
    for (column, line) in across.chunks_exact_mut(rows).enumerate() {
        let numbers = matrix[column..].iter().step_by(columns);
        line.iter_mut().zip(numbers).for_each(|(to, from)| *to = *from);
    }
    across
}
