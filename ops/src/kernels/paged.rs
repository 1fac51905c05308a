//! Attention over a paged KV cache. Each tile of query tokens reads a run of pages once, which
//! gives a partial result. A token may be in several tiles, and its partial results are then
//! merged.

use crate::kernels::aligned::Aligned;
use crate::kernels::attention::{Heads, Partial, attend_blocks};
use crate::kernels::cpu::{Bf16, Kernels, WIDTH_STEP};
use crate::kernels::fp32::Fp32Kernels;
use crate::kernels::lanes::{Lanes, lane_offsets};
use crate::kernels::memory::{BLOCK, new_block, read_block, write_token};
use crate::kernels::product::ROW_STEP;
use crate::kernels::threads::{in_parallel, parallel_for};

/// The number of tokens in a page of the KV cache.
pub const PAGE_TOKENS: usize = BLOCK;

/// One layer's pages in bf16. A page has the layout of a block in `memory.rs`. Pages are allocated
/// on demand, up to the last page that has been written.
pub struct Pages {
    shape: Heads,
    pages: Vec<Aligned<Bf16>>,
}

/// Query tokens that attend to the same run of pages.
#[derive(Clone, Debug)]
pub struct PageTile {
    pub pages: Vec<u32>,
    /// The position, in the sequences, of the first key of `pages`.
    pub first_key: usize,
    /// For each token, its index among the step's `T` tokens and its position in its sequence.
    pub tokens: Vec<(usize, usize)>,
}

impl Pages {
    /// The head size must be a multiple of [`WIDTH_STEP`].
    pub fn new(shape: Heads) -> Self {
        assert!(shape.size.is_multiple_of(WIDTH_STEP));
        Self { shape, pages: Vec::new() }
    }

    /// Stores `[T, G, D]` keys and values. A token's slot is `page * PAGE_TOKENS + offset`.
    pub fn store(&mut self, slots: &[usize], keys: &[Bf16], values: &[Bf16]) {
        let Heads { groups, size, .. } = self.shape;
        let tokens = keys.chunks(groups * size).zip(values.chunks(groups * size));
        for (slot, (keys, values)) in slots.iter().zip(tokens) {
            let page = self.page_mut(slot / PAGE_TOKENS);
            write_token(page, slot % PAGE_TOKENS, size, keys, values);
        }
    }

    /// Copies the page `from` over the page `to`.
    pub fn copy(&mut self, from: usize, to: usize) {
        *self.page_mut(to) = self.pages[from].clone();
    }

    fn page_mut(&mut self, page: usize) -> &mut Aligned<Bf16> {
        while self.pages.len() <= page {
            self.pages.push(new_block(self.shape.groups, self.shape.size));
        }
        &mut self.pages[page]
    }
}

impl PageTile {
    /// Copies one group's heads of the tile's tokens out of `queries`, `[T, H, D]`. The result is
    /// `[rows, D]`, padded with zeros to a multiple of `row_step` rows.
    #[inline(always)]
    fn gather<T: Copy + Default>(
        &self,
        shape: Heads,
        group: usize,
        queries: &[T],
        row_step: usize,
    ) -> Aligned<T> {
        let per_group = shape.heads_per_group();
        let padded_rows = (self.tokens.len() * per_group).next_multiple_of(row_step);
        let token_width = per_group * shape.size;

        let mut rows = Aligned::zeros(padded_rows * shape.size);
        for (token_rows, &(token, _)) in rows.chunks_mut(token_width).zip(&self.tokens) {
            let start = (token * shape.heads + group * per_group) * shape.size;
            token_rows.copy_from_slice(&queries[start..][..token_width]);
        }
        rows
    }

    /// How many of the tile's keys each unpadded row of [`PageTile::gather`] sees.
    #[inline(always)]
    fn visible_keys(&self, shape: Heads) -> Vec<usize> {
        let per_group = shape.heads_per_group();
        let tile_keys = self.pages.len() * PAGE_TOKENS;

        let mut visible_keys = Vec::with_capacity(self.tokens.len() * per_group);
        for &(_, position) in &self.tokens {
            let visible = (position + 1).saturating_sub(self.first_key).min(tile_keys);
            visible_keys.extend(std::iter::repeat_n(visible, per_group));
        }
        visible_keys
    }
}

impl Kernels {
    /// Attends `queries`, `[T, H, D]`, into `out` of the same shape.
    pub fn attend_pages(
        self,
        pages: &Pages,
        tiles: &[PageTile],
        queries: &[Bf16],
        out: &mut [Bf16],
    ) {
        let shape = pages.shape;
        let token_width = shape.heads * shape.size;

        let mut partials = Partials::new(shape, tiles, queries.len() / token_width);
        parallel_for!(self, partials.pieces(tiles), |piece| {
            let Piece { tile, group, result } = piece;
            let read_page =
                |page: &u32| read_block(&pages.pages[*page as usize], group, shape.size);
            let blocks: Vec<_> = tile.pages.iter().map(read_page).collect();
            let rows = tile.gather(shape, group, queries, ROW_STEP);
            *result = Some(attend_blocks(shape, &rows, &tile.visible_keys(shape), &blocks));
        });

        parallel_for!(self, out.chunks_mut(token_width).enumerate(), |(token, out)| {
            let mut merged = vec![0.0; out.len()];
            partials.merge(token, &mut merged);
            for i in lane_offsets(out.len()) {
                Lanes::load(&merged[i..]).store_bf16(&mut out[i..]);
            }
        });
    }
}

impl Fp32Kernels {
    /// Attends `queries`, `[T, H, D]`, into `out` of the same shape. The keys and the values are
    /// `[G, pages, PAGE_TOKENS, D]` each. A token that is in no tile gets zeros.
    pub fn attend_pages(
        self,
        shape: Heads,
        [keys, values]: [&[f32]; 2],
        tiles: &[PageTile],
        queries: &[f32],
        out: &mut [f32],
    ) {
        let token_width = shape.heads * shape.size;
        let group_length = keys.len() / shape.groups;
        let page_length = PAGE_TOKENS * shape.size;

        let mut partials = Partials::new(shape, tiles, queries.len() / token_width);
        in_parallel(partials.pieces(tiles), |Piece { tile, group, result }| {
            let blocks = tile.pages.iter().map(|&page| {
                let start = group * group_length + page as usize * page_length;
                [&keys[start..][..page_length], &values[start..][..page_length]]
            });
            let rows = tile.gather(shape, group, queries, 1);
            *result =
                Some(self.attend_blocks(shape.size, &rows, &tile.visible_keys(shape), blocks));
        });

        for (token, out) in out.chunks_mut(token_width).enumerate() {
            partials.merge(token, out);
        }
    }
}

/// The partial results of a step's tiles.
struct Partials {
    shape: Heads,
    /// `[tiles, G]`. An entry is `None` until its piece of work is done.
    results: Vec<Option<Partial>>,
    /// For each token of the step, where it appears in the tiles.
    appearances: Vec<Vec<Appearance>>,
}

/// Says that a token is `tiles[tile].tokens[index]`.
#[derive(Clone, Copy)]
struct Appearance {
    tile: usize,
    index: usize,
}

/// One thread's piece of work: one group of heads in one tile.
struct Piece<'a> {
    tile: &'a PageTile,
    group: usize,
    result: &'a mut Option<Partial>,
}

impl Partials {
    fn new(shape: Heads, tiles: &[PageTile], tokens: usize) -> Self {
        let mut appearances = vec![Vec::new(); tokens];
        for (tile_index, tile) in tiles.iter().enumerate() {
            for (index, &(token, _)) in tile.tokens.iter().enumerate() {
                appearances[token].push(Appearance { tile: tile_index, index });
            }
        }
        let results = (0..tiles.len() * shape.groups).map(|_| None).collect();
        Self { shape, results, appearances }
    }

    fn pieces<'a>(&'a mut self, tiles: &'a [PageTile]) -> impl Iterator<Item = Piece<'a>> + Send {
        let groups = self.shape.groups;
        self.results.iter_mut().enumerate().map(move |(index, result)| Piece {
            tile: &tiles[index / groups],
            group: index % groups,
            result,
        })
    }

    /// Merges a token's partial results, and writes its attention to `out`, `[H, D]`.
    #[inline(always)]
    fn merge(&self, token: usize, out: &mut [f32]) {
        let Heads { groups, size, .. } = self.shape;
        let per_group = self.shape.heads_per_group();

        for (head, head_out) in out.chunks_mut(size).enumerate() {
            // The head's softmax state and weighted sums in each of the token's tiles.
            let parts = self.appearances[token].iter().filter_map(|&Appearance { tile, index }| {
                let partial = self.results[tile * groups + head / per_group].as_ref()?;
                let row = index * per_group + head % per_group;
                Some((partial.states[row], &partial.sums[row * size..][..size]))
            });

            // Each part's weights are relative to its own maximum, so bring them to a common one.
            let states = parts.clone().map(|(state, _)| state);
            let max = states.clone().map(|state| state.max).fold(f32::MIN, f32::max);
            let total: f32 = states.map(|state| state.total * (state.max - max).exp2()).sum();

            head_out.fill(0.0);
            for (state, sums) in parts {
                let weight = (state.max - max).exp2() / total;
                for (out, sum) in head_out.iter_mut().zip(sums) {
                    *out += weight * sum;
                }
            }
        }
    }
}
