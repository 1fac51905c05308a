//! Causal attention in the style of FlashAttention: an online softmax that holds the scores of only
//! a few queries and keys at a time.
//!
//! The query heads that share keys become rows of one matrix product. Scores are scaled by
//! `log2(e)`, so all exponentials and logarithms are to the base 2.

use std::f32::consts::LOG2_E;

use crate::kernels::aligned::Aligned;
use crate::kernels::cpu::{Bf16, Kernels};
use crate::kernels::lanes::{Lanes, lane_offsets};
use crate::kernels::layout::{Strided, StridedMut};
use crate::kernels::memory::{BLOCK, KvBlock, Memory};
use crate::kernels::product::{ROW_STEP, multiply};
use crate::kernels::threads::parallel_for;

/// The most query tokens in a tile.
const TILE_TOKENS: usize = 8;
/// The number of keys whose scores are held at once.
const CHUNK_KEYS: usize = 4 * BLOCK;

/// The shape of grouped-query attention.
#[derive(Clone, Copy, Debug)]
pub struct Heads {
    /// The number of query heads, `H`.
    pub heads: usize,
    /// The number of key/value heads, `G`.
    pub groups: usize,
    /// The size of a head, `D`.
    pub size: usize,
}

/// One sequence to attend. Its queries are its last `tokens` tokens.
#[derive(Clone, Copy)]
pub struct Queries<'a> {
    pub tokens: usize,
    /// The keys and values of the whole sequence, including the query tokens.
    pub memory: &'a Memory,
}

/// Some consecutive query tokens, and one group of their heads. A tile is treated as a matrix with
/// a row for each head of each token.
#[derive(Clone, Copy)]
pub(crate) struct Tile {
    pub(crate) shape: Heads,
    pub(crate) group: usize,
    pub(crate) tokens: usize,
    /// The position of the tile's first token in its sequence.
    pub(crate) first_position: usize,
}

/// The attention of some rows over some of their keys, before it is normalised.
pub(crate) struct Partial {
    /// `[rows, D]`: the weighted sums of the values.
    pub(crate) sums: Aligned<f32>,
    /// `[rows]`
    pub(crate) states: Vec<SoftmaxState>,
}

/// One row's running state in an online softmax. A key's weight is `2^(scaled score - max)`.
#[derive(Clone, Copy)]
pub(crate) struct SoftmaxState {
    /// The largest scaled score so far.
    pub(crate) max: f32,
    /// The sum of the weights so far.
    pub(crate) total: f32,
}

/// One thread's piece of work: all heads of some consecutive tokens.
struct Piece<'a> {
    memory: &'a Memory,
    tokens: usize,
    first_position: usize,
    /// `[tokens, H, D]`
    queries: &'a [Bf16],
    /// `[tokens, H, D]`
    out: &'a mut [Bf16],
    /// `[tokens, H]`
    log_sums: &'a mut [f32],
}

impl Partial {
    #[inline(always)]
    pub(crate) fn new(rows: usize, head_size: usize) -> Self {
        let no_keys_yet = SoftmaxState { max: f32::MIN, total: 0.0 };
        Self { sums: Aligned::zeros(rows * head_size), states: vec![no_keys_yet; rows] }
    }
}

impl Heads {
    /// `log2(e) / sqrt(D)`, which turns the dot product of a query and a key into an exponent of 2.
    #[inline(always)]
    pub(crate) fn scale(&self) -> f32 {
        LOG2_E / (self.size as f32).sqrt()
    }

    /// `H / G`, the number of query heads that share one key/value head.
    #[inline(always)]
    pub(crate) fn heads_per_group(&self) -> usize {
        self.heads / self.groups
    }
}

impl Tile {
    #[inline(always)]
    pub(crate) fn rows(&self) -> usize {
        self.tokens * self.shape.heads_per_group()
    }

    /// The number of rows, rounded up to what the matrix product accepts.
    #[inline(always)]
    pub(crate) fn padded_rows(&self) -> usize {
        self.rows().next_multiple_of(ROW_STEP)
    }

    /// The index of a row in the flattened `[tokens, H]`.
    #[inline(always)]
    pub(crate) fn head_index(&self, row: usize) -> usize {
        let per_group = self.shape.heads_per_group();
        let token = row / per_group;
        token * self.shape.heads + self.group * per_group + row % per_group
    }

    /// How many keys a row sees. A padding row sees none.
    #[inline(always)]
    pub(crate) fn visible_keys(&self, row: usize) -> usize {
        if row < self.rows() {
            self.first_position + row / self.shape.heads_per_group() + 1
        } else {
            0
        }
    }

    /// The number of blocks of keys that the tile's last token sees.
    #[inline(always)]
    pub(crate) fn visible_blocks(&self) -> usize {
        (self.first_position + self.tokens).div_ceil(BLOCK)
    }

    /// Copies the tile's rows out of `[tokens, H, D]`, as `[padded rows, D]`.
    #[inline(always)]
    pub(crate) fn gather(&self, all_heads: &[Bf16]) -> Aligned<Bf16> {
        let size = self.shape.size;
        let mut rows = Aligned::zeros(self.padded_rows() * size);
        for row in 0..self.rows() {
            let head = &all_heads[self.head_index(row) * size..][..size];
            rows[row * size..][..size].copy_from_slice(head);
        }
        rows
    }
}

impl Kernels {
    /// Attends the packed `queries` of several sequences, `[T, H, D]`, into `out` of the same
    /// shape. `log_sums`, `[T, H]`, gets the base-2 log-sum-exps, from which the backward pass
    /// recomputes the softmax.
    pub fn attend(
        self,
        shape: Heads,
        sequences: &[Queries],
        mut queries: &[Bf16],
        mut out: &mut [Bf16],
        mut log_sums: &mut [f32],
    ) {
        const TOO_SHORT: &str = "the buffers must have a row for every query token";
        let width = shape.heads * shape.size;

        let mut pieces = Vec::new();
        for sequence in sequences {
            let first_query = sequence.memory.tokens() - sequence.tokens;
            for start in (0..sequence.tokens).step_by(TILE_TOKENS) {
                let tokens = TILE_TOKENS.min(sequence.tokens - start);
                pieces.push(Piece {
                    memory: sequence.memory,
                    tokens,
                    first_position: first_query + start,
                    queries: queries.split_off(..tokens * width).expect(TOO_SHORT),
                    out: out.split_off_mut(..tokens * width).expect(TOO_SHORT),
                    log_sums: log_sums.split_off_mut(..tokens * shape.heads).expect(TOO_SHORT),
                });
            }
        }

        parallel_for!(self, pieces.into_iter(), |piece| {
            let Piece { memory, tokens, first_position, queries, out, log_sums } = piece;
            for group in 0..shape.groups {
                let tile = Tile { shape, group, tokens, first_position };
                attend_tile(tile, memory, queries, out, log_sums);
            }
        });
    }
}

/// Attends one tile, and writes its rows of `out` and `log_sums`.
#[inline(always)]
fn attend_tile(
    tile: Tile,
    memory: &Memory,
    queries: &[Bf16],
    out: &mut [Bf16],
    log_sums: &mut [f32],
) {
    let size = tile.shape.size;
    let blocks: Vec<KvBlock> =
        (0..tile.visible_blocks()).map(|block| memory.block(block, tile.group)).collect();
    let visible_keys: Vec<usize> = (0..tile.rows()).map(|row| tile.visible_keys(row)).collect();
    let Partial { sums, states } =
        attend_blocks(tile.shape, &tile.gather(queries), &visible_keys, &blocks);

    for (row, state) in states.iter().enumerate().take(tile.rows()) {
        let head = tile.head_index(row);
        log_sums[head] = state.max + state.total.log2();
        for i in lane_offsets(size) {
            let normalised = Lanes::load(&sums[row * size + i..]) / Lanes::splat(state.total);
            normalised.store_bf16(&mut out[head * size + i..]);
        }
    }
}

/// Attends `queries`, `[rows, D]` with the rows padded to [`ROW_STEP`], to the keys of `blocks`.
/// Row `i` sees only the first `visible_keys[i]` keys. The padding rows have no entry in
/// `visible_keys`.
#[inline(always)]
pub(crate) fn attend_blocks(
    shape: Heads,
    queries: &[Bf16],
    visible_keys: &[usize],
    blocks: &[KvBlock],
) -> Partial {
    let size = shape.size;
    let rows = queries.len() / size;
    let scale = shape.scale();
    let queries = Strided { data: queries, stride: size };
    let mut scores = Aligned::<f32>::zeros(rows * CHUNK_KEYS);
    let mut weights = Aligned::<Bf16>::zeros(rows * CHUNK_KEYS);
    let Partial { mut sums, mut states } = Partial::new(rows, size);

    for (chunk_index, chunk) in blocks.chunks(CHUNK_KEYS / BLOCK).enumerate() {
        let first_key = chunk_index * CHUNK_KEYS;

        // scores = queries @ keys.T
        for (index, block) in chunk.iter().enumerate() {
            let block_scores =
                StridedMut { data: &mut scores[index * BLOCK..], stride: CHUNK_KEYS };
            multiply::<false>(rows, block_scores, queries, block.keys);
        }

        // weights = 2^(scores * scale - max)
        for (row, (state, visible)) in states.iter_mut().zip(visible_keys).enumerate() {
            let visible = visible.saturating_sub(first_key).min(CHUNK_KEYS);
            let row_scores = &scores[row * CHUNK_KEYS..];
            let row_weights = &mut weights[row * CHUNK_KEYS..][..chunk.len() * BLOCK];
            let new_max = state.max.max(max_of_first(row_scores, visible) * scale);
            let chunk_total = write_weights(row_scores, visible, scale, new_max, row_weights);

            // The earlier chunks were weighted relative to the old maximum.
            if new_max > state.max && first_key > 0 {
                let rescale = (state.max - new_max).exp2();
                state.total *= rescale;
                for sum in &mut sums[row * size..][..size] {
                    *sum *= rescale;
                }
            }
            state.max = new_max;
            state.total += chunk_total;
        }

        // sums += weights @ values
        for (index, block) in chunk.iter().enumerate() {
            let block_weights = Strided { data: &weights[index * BLOCK..], stride: CHUNK_KEYS };
            let out = StridedMut { data: &mut sums, stride: size };
            multiply::<true>(rows, out, block_weights, block.values);
        }
    }
    Partial { sums, states }
}

/// The largest of the first `count` scores, or `f32::MIN` if `count` is 0.
#[inline(always)]
fn max_of_first(scores: &[f32], count: usize) -> f32 {
    let mut max = Lanes::splat(f32::MIN);
    for i in lane_offsets(count) {
        max = max.max(Lanes::load(&scores[i..]).keep_first(count - i, f32::MIN));
    }
    max.reduce_max()
}

/// Sets the first `visible` of `weights` to `2^(score * scale - max)`, and the rest to zero.
/// Returns the sum of the weights before they are rounded to bf16.
#[inline(always)]
fn write_weights(
    scores: &[f32],
    visible: usize,
    scale: f32,
    max: f32,
    weights: &mut [Bf16],
) -> f32 {
    let mut total = Lanes::splat(0.0);
    for i in lane_offsets(weights.len()) {
        let exponent = Lanes::load(&scores[i..]).mul_add(Lanes::splat(scale), Lanes::splat(-max));
        let weight = exponent.exp2().keep_first(visible.saturating_sub(i), 0.0);
        weight.store_bf16(&mut weights[i..]);
        total = total + weight;
    }
    total.reduce_sum()
}
