//! The backward pass of [`Kernels::attend`], for one sequence. As in FlashAttention, the softmax
//! weights are recomputed one block of keys at a time, so memory is linear in the length.
//!
//! ```text
//! weights      = softmax(queries @ keys.T / sqrt(D))
//! grad_weights = grad_out @ values.T
//! grad_scores  = weights * (grad_weights - sum(grad_out * out)) / sqrt(D)
//! grad_queries = grad_scores @ keys
//! grad_keys    = grad_scores.T @ queries
//! grad_values  = weights.T @ grad_out
//! ```

use crate::kernels::aligned::Aligned;
use crate::kernels::attention::{Heads, Tile};
use crate::kernels::cpu::{Bf16, Kernels};
use crate::kernels::lanes::{Lanes, lane_offsets};
use crate::kernels::layout::{Paired, Strided, StridedMut};
use crate::kernels::memory::{BLOCK, Memory};
use crate::kernels::product::{ROW_STEP, multiply};
use crate::kernels::threads::{parallel_for, thread_count};

/// The most query tokens in a tile.
const TILE_TOKENS: usize = 32;
/// Each worker has its own fp32 gradients of all keys and values, so workers cost memory.
const MAX_WORKERS: usize = 16;

/// The inputs and the results of the forward pass. The queries are the last `T` of `K` tokens.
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

/// The buffers that receive the gradients. Each has the shape of its input in [`Attended`].
pub struct AttentionGradient<'a> {
    pub queries: &'a mut [Bf16],
    pub keys: &'a mut [Bf16],
    pub values: &'a mut [Bf16],
}

/// Everything that the workers read.
struct Sequence<'a> {
    attended: Attended<'a>,
    /// `[T, H, D]`
    grad_out: &'a [Bf16],
    /// The layout of the forward pass, which has the keys transposed.
    memory: Memory,
    /// The keys and values in each other's places: the values transposed, and the keys as they are.
    swapped_memory: Memory,
    /// `K - T`, the position of the first query.
    first_query: usize,
}

/// One thread's share of the query tokens.
struct Worker<'a> {
    runs: Vec<QueryRun<'a>>,
    /// `[blocks, G, 2, D, BLOCK]`: what these queries add to the gradients of the keys (0) and of
    /// the values (1), with each block transposed.
    grad_kv: Aligned<f32>,
}

/// Up to [`TILE_TOKENS`] consecutive query tokens.
struct QueryRun<'a> {
    first_position: usize,
    /// `[tokens, H, D]`
    grad_queries: &'a mut [Bf16],
}

/// What the softmax's backward pass needs to know about one row of a tile.
#[derive(Clone, Copy, Default)]
struct RowStats {
    visible_keys: usize,
    log_sum: f32,
    /// `sum(grad_out * out)`
    delta: f32,
}

/// The softmax's backward pass for one tile, and the buffers that it reuses for each block of keys.
/// A *strip* is [`ROW_STEP`] rows of the tile.
struct SoftmaxBackward {
    /// `log2(e) / sqrt(D)`
    score_scale: Lanes,
    /// `1 / sqrt(D)`
    grad_scale: Lanes,
    /// `[rows]`
    stats: Vec<RowStats>,
    /// Input, `[ROW_STEP, BLOCK]`: one strip of `queries @ keys.T`.
    scores: Aligned<f32>,
    /// Input, `[ROW_STEP, BLOCK]`: one strip of `grad_out @ values.T`.
    grad_weights: Aligned<f32>,
    /// Output, `[rows, BLOCK]`.
    grad_scores: Aligned<Bf16>,
    /// Output: `grad_scores` again, in the [`Paired`] layout.
    paired_grad_scores: Aligned<Bf16>,
    /// Output, `[rows, BLOCK]` in the [`Paired`] layout.
    paired_weights: Aligned<Bf16>,
}

impl Kernels {
    /// Fills `gradient` from `grad_out`, the gradient of `attended.out`. The result is the same,
    /// bit for bit, in every run with the same number of threads.
    pub fn attention_gradient(
        self,
        shape: Heads,
        attended: Attended,
        grad_out: &[Bf16],
        gradient: AttentionGradient,
    ) {
        let sequence = Sequence::new(self, shape, attended, grad_out);
        let mut workers = divide_queries(shape, &sequence, gradient.queries);

        parallel_for!(self, workers.iter_mut(), |worker| {
            for group in 0..shape.groups {
                for run in &mut worker.runs {
                    let tokens = run.grad_queries.len() / (shape.heads * shape.size);
                    let tile = Tile { shape, group, tokens, first_position: run.first_position };
                    sequence.tile_gradient(tile, run.grad_queries, &mut worker.grad_kv);
                }
            }
        });

        let block_length = BLOCK * shape.groups * shape.size;
        let key_blocks = gradient.keys.chunks_mut(block_length);
        let value_blocks = gradient.values.chunks_mut(block_length);
        let blocks = key_blocks.zip(value_blocks).enumerate();
        parallel_for!(self, blocks, |(block, (grad_keys, grad_values))| {
            let grad_kv = sum_over_workers(shape, &workers, block);
            untranspose(shape, &grad_kv, grad_keys, grad_values);
        });
    }
}

/// The length of one block of [`Worker::grad_kv`], which is `[G, 2, D, BLOCK]`.
#[inline(always)]
fn grad_kv_block_length(shape: Heads) -> usize {
    shape.groups * 2 * shape.size * BLOCK
}

/// Assigns runs of query tokens to the workers in turn. The assignment is fixed, so the order of
/// the sums does not depend on which thread is faster.
fn divide_queries<'a>(
    shape: Heads,
    sequence: &Sequence,
    grad_queries: &'a mut [Bf16],
) -> Vec<Worker<'a>> {
    let runs = grad_queries.chunks_mut(TILE_TOKENS * shape.heads * shape.size);
    let worker_count = thread_count().min(MAX_WORKERS).min(runs.len());
    let grad_kv_length = sequence.memory.tokens().div_ceil(BLOCK) * grad_kv_block_length(shape);

    let mut workers: Vec<Worker> = (0..worker_count)
        .map(|_| Worker { runs: Vec::new(), grad_kv: Aligned::zeros(grad_kv_length) })
        .collect();
    for (index, grad_queries) in runs.enumerate() {
        let first_position = sequence.first_query + index * TILE_TOKENS;
        workers[index % worker_count].runs.push(QueryRun { first_position, grad_queries });
    }
    workers
}

/// One block of [`Worker::grad_kv`], summed over the workers and rounded to bf16.
#[inline(always)]
fn sum_over_workers(shape: Heads, workers: &[Worker], block: usize) -> Vec<Bf16> {
    let length = grad_kv_block_length(shape);
    let mut rounded = vec![0; length];
    for i in lane_offsets(length) {
        let mut sum = Lanes::splat(0.0);
        for worker in workers {
            sum = sum + Lanes::load(&worker.grad_kv[block * length + i..]);
        }
        sum.store_bf16(&mut rounded[i..]);
    }
    rounded
}

/// Copies one block, `[G, 2, D, BLOCK]`, to `grad_keys` and `grad_values`, `[tokens, G, D]` each.
#[inline(always)]
fn untranspose(shape: Heads, grad_kv: &[Bf16], grad_keys: &mut [Bf16], grad_values: &mut [Bf16]) {
    let Heads { groups, size, .. } = shape;
    for (half, grad) in [grad_keys, grad_values].into_iter().enumerate() {
        for (head_index, head) in grad.chunks_mut(size).enumerate() {
            let token = head_index / groups;
            let group = head_index % groups;
            let column = &grad_kv[(group * 2 + half) * size * BLOCK + token..];
            for (target, source) in head.iter_mut().zip(column.iter().step_by(BLOCK)) {
                *target = *source;
            }
        }
    }
}

impl<'a> Sequence<'a> {
    fn new(kernels: Kernels, shape: Heads, attended: Attended<'a>, grad_out: &'a [Bf16]) -> Self {
        let Attended { keys, values, .. } = attended;
        let mut memory = Memory::new(shape.groups, shape.size);
        let mut swapped_memory = Memory::new(shape.groups, shape.size);
        let layouts = [(&mut memory, keys, values), (&mut swapped_memory, values, keys)];
        kernels.parallel_for(layouts.into_iter(), |(memory, as_keys, as_values)| {
            memory.extend(as_keys, as_values);
        });

        let query_tokens = attended.log_sums.len() / shape.heads;
        let first_query = memory.tokens() - query_tokens;
        Self { attended, grad_out, memory, swapped_memory, first_query }
    }

    /// Writes the tile's rows of `grad_queries`, `[tile tokens, H, D]`, and adds the tile's share
    /// to `grad_kv`, which is a [`Worker::grad_kv`].
    #[inline(always)]
    fn tile_gradient(&self, tile: Tile, grad_queries: &mut [Bf16], grad_kv: &mut [f32]) {
        let Heads { heads, groups, size } = tile.shape;
        let rows = tile.padded_rows();
        let first_head = (tile.first_position - self.first_query) * heads;

        let queries = tile.gather(&self.attended.queries[first_head * size..]); // [rows, D]
        let grad_out = tile.gather(&self.grad_out[first_head * size..]); // [rows, D]
        let queries_t = transpose(&queries, size); // [D, rows]
        let grad_out_t = transpose(&grad_out, size); // [D, rows]
        let stats = self.row_stats(tile, first_head, &grad_out);
        let mut softmax = SoftmaxBackward::new(tile.shape, stats);
        let mut grad_rows = Aligned::<f32>::zeros(rows * size); // [rows, D]

        for block in 0..tile.visible_blocks() {
            let keys_t = self.memory.block(block, tile.group).keys; // [D, BLOCK]
            let swapped = self.swapped_memory.block(block, tile.group);
            let values_t = swapped.keys; // [D, BLOCK]
            let keys = swapped.values; // [BLOCK, D]

            for first_row in (0..rows).step_by(ROW_STEP) {
                // scores = queries @ keys.T
                let out = StridedMut { data: &mut softmax.scores, stride: BLOCK };
                let left = Strided { data: &queries[first_row * size..], stride: size };
                multiply::<false>(ROW_STEP, out, left, keys_t);

                // grad_weights = grad_out @ values.T
                let out = StridedMut { data: &mut softmax.grad_weights, stride: BLOCK };
                let left = Strided { data: &grad_out[first_row * size..], stride: size };
                multiply::<false>(ROW_STEP, out, left, values_t);

                softmax.run_strip(first_row, block * BLOCK);
            }

            // grad_queries += grad_scores @ keys
            let out = StridedMut { data: &mut grad_rows, stride: size };
            let left = Strided { data: &softmax.grad_scores, stride: BLOCK };
            multiply::<true>(rows, out, left, keys);

            let start = (block * groups + tile.group) * 2 * size * BLOCK;
            let (grad_keys_t, grad_values_t) = grad_kv[start..].split_at_mut(size * BLOCK);

            // grad_keys.T += queries.T @ grad_scores
            let out = StridedMut { data: grad_keys_t, stride: BLOCK };
            let left = Strided { data: &queries_t, stride: rows };
            let right = Paired { data: &softmax.paired_grad_scores, width: BLOCK };
            multiply::<true>(size, out, left, right);

            // grad_values.T += grad_out.T @ weights
            let out = StridedMut { data: grad_values_t, stride: BLOCK };
            let left = Strided { data: &grad_out_t, stride: rows };
            let right = Paired { data: &softmax.paired_weights, width: BLOCK };
            multiply::<true>(size, out, left, right);
        }

        for row in 0..tile.rows() {
            for i in lane_offsets(size) {
                let grad = Lanes::load(&grad_rows[row * size + i..]);
                grad.store_bf16(&mut grad_queries[tile.head_index(row) * size + i..]);
            }
        }
    }

    /// The statistics of each padded row of a tile. `first_head` is the index of the tile's first
    /// token in the flattened `[T, H]`, and `grad_out` holds the tile's gathered rows.
    #[inline(always)]
    fn row_stats(&self, tile: Tile, first_head: usize, grad_out: &[Bf16]) -> Vec<RowStats> {
        let size = tile.shape.size;
        let mut all_stats = vec![RowStats::default(); tile.padded_rows()];
        for (row, stats) in all_stats.iter_mut().enumerate().take(tile.rows()) {
            let head = first_head + tile.head_index(row);
            let mut delta = Lanes::splat(0.0);
            for i in lane_offsets(size) {
                let out = Lanes::load_bf16(&self.attended.out[head * size + i..]);
                delta = out.mul_add(Lanes::load_bf16(&grad_out[row * size + i..]), delta);
            }
            *stats = RowStats {
                visible_keys: tile.visible_keys(row),
                log_sum: self.attended.log_sums[head],
                delta: delta.reduce_sum(),
            };
        }
        all_stats
    }
}

impl SoftmaxBackward {
    #[inline(always)]
    fn new(shape: Heads, stats: Vec<RowStats>) -> Self {
        let rows = stats.len();
        Self {
            score_scale: Lanes::splat(shape.scale()),
            grad_scale: Lanes::splat((shape.size as f32).sqrt().recip()),
            stats,
            scores: Aligned::zeros(ROW_STEP * BLOCK),
            grad_weights: Aligned::zeros(ROW_STEP * BLOCK),
            grad_scores: Aligned::zeros(rows * BLOCK),
            paired_grad_scores: Aligned::zeros(rows * BLOCK),
            paired_weights: Aligned::zeros(rows * BLOCK),
        }
    }

    /// Turns the two inputs into the outputs' rows from `first_row` on, for the block of keys that
    /// starts at `first_key`. Rows go two at a time, since the paired layout interleaves them.
    #[inline(always)]
    fn run_strip(&mut self, first_row: usize, first_key: usize) {
        for pair in 0..ROW_STEP / 2 {
            let even_row = first_row + 2 * pair;
            for column in lane_offsets(BLOCK) {
                let (even_weight, even_grad) =
                    self.weight_and_grad_score(first_row, 2 * pair, first_key, column);
                let (odd_weight, odd_grad) =
                    self.weight_and_grad_score(first_row, 2 * pair + 1, first_key, column);

                even_grad.store_bf16(&mut self.grad_scores[even_row * BLOCK + column..]);
                odd_grad.store_bf16(&mut self.grad_scores[(even_row + 1) * BLOCK + column..]);

                let paired = even_row * BLOCK + 2 * column;
                even_weight.store_bf16_interleaved(odd_weight, &mut self.paired_weights[paired..]);
                even_grad.store_bf16_interleaved(odd_grad, &mut self.paired_grad_scores[paired..]);
            }
        }
    }

    /// The softmax weights and the scores' gradients for sixteen columns of one row of the strip.
    #[inline(always)]
    fn weight_and_grad_score(
        &self,
        first_row: usize,
        strip_row: usize,
        first_key: usize,
        column: usize,
    ) -> (Lanes, Lanes) {
        let RowStats { visible_keys, log_sum, delta } = self.stats[first_row + strip_row];
        let score = Lanes::load(&self.scores[strip_row * BLOCK + column..]);
        let grad_weight = Lanes::load(&self.grad_weights[strip_row * BLOCK + column..]);

        let exponent = score.mul_add(self.score_scale, Lanes::splat(-log_sum));
        let weight =
            exponent.exp2().keep_first(visible_keys.saturating_sub(first_key + column), 0.0);
        let grad_score = weight * self.grad_scale * (grad_weight - Lanes::splat(delta));
        (weight, grad_score)
    }
}

/// `[rows, columns]` to `[columns, rows]`.
fn transpose(matrix: &[Bf16], columns: usize) -> Vec<Bf16> {
    let rows = matrix.len() / columns;
    let mut transposed = vec![0; matrix.len()];
    for (column, target_row) in transposed.chunks_exact_mut(rows).enumerate() {
        let source_column = matrix[column..].iter().step_by(columns);
        // `for_each` is twice as fast here as a `for` loop.
        target_row.iter_mut().zip(source_column).for_each(|(target, source)| *target = *source);
    }
    transposed
}
