//! The paged KV cache for GPUs, on the kernels of `python/arc_train/kernels/paged_attention.py`.
//!
//! The host describes each step in four int32 [`Tables`], whose format the Python file documents.
//! Everything that varies from step to step is in those tables. They share one buffer at a fixed
//! address whenever they fit, so that a CUDA graph can replay the step.

use anyhow::Result;
use tch::{Kind, Tensor};

use super::cache::{CacheShape, KvCache, MOST_REPLAYED_TOKENS, Span, place_spans, slots};
use super::page_tensors::{LayerPages, PageTensors};
use super::tiles::{TileLimits, plan_tiles};
use crate::attention::KeysValues;
use crate::kernels::PageTile;
use crate::libtorch::call;
use crate::upload::upload_into;

/// The query rows of a tile: its tokens, times the heads that share keys.
const TILE_ROWS: usize = 64;
/// With eight key heads, this gives about eight programs for each of an H100's multiprocessors.
const TILES_ON_GPU: usize = 128;
/// Triton's interpreter runs one program at a time, so more tiles would gain nothing.
const TILES_ON_CPU: usize = 4;
/// Each table starts at a multiple of this many int32s. Triton would compile a kernel again for a
/// pointer that is not a multiple of 16 bytes.
const ALIGNMENT: usize = 4;
/// Marks an unused entry of a table.
const UNUSED: i32 = -1;

pub(crate) struct TritonCache {
    tensors: PageTensors,
    limits: TileLimits,
    /// The buffer that holds the tables of every replayable step.
    fixed_buffer: Tensor,
    /// The current step's tables, as views into one buffer.
    tables: Tables<Tensor>,
    /// The number of parts to allocate in the current step.
    parts: usize,
}

/// One value for each of a step's tables, in the order in which the tables lie in their buffer.
///
/// A *part* is one token's attention over one tile. A token's parts are merged into its result.
#[derive(Default)]
struct Tables<T> {
    /// `[T]`: where each token's key and value are stored.
    slots: T,
    /// `[T + 1]`: the parts of token `t` are `first_parts[t]..first_parts[t + 1]`.
    first_parts: T,
    /// `[tiles, tile_width]`: a row for each tile.
    tiles: T,
    /// The pages of all tiles, end to end.
    pages: T,
}

/// How many tiles, parts and entries of the page table a step needs, or has room for.
#[derive(Clone, Copy)]
struct Counts {
    tiles: usize,
    parts: usize,
    pages: usize,
}

impl Counts {
    fn fits_in(self, capacity: Self) -> bool {
        self.tiles <= capacity.tiles && self.parts <= capacity.parts && self.pages <= capacity.pages
    }
}

impl Tables<usize> {
    /// Given the tables' lengths, the offset of each table in the buffer.
    fn offsets(&self) -> Self {
        let first_parts = self.slots.next_multiple_of(ALIGNMENT);
        let tiles = first_parts + self.first_parts.next_multiple_of(ALIGNMENT);
        let pages = tiles + self.tiles.next_multiple_of(ALIGNMENT);
        Self { slots: 0, first_parts, tiles, pages }
    }

    /// Given the tables' lengths, the length of a buffer that holds them all.
    fn buffer_length(&self) -> usize {
        self.offsets().pages + self.pages.next_multiple_of(ALIGNMENT)
    }
}

impl Tables<Vec<i32>> {
    /// Joins the tables at their `offsets`, and fills the gaps with [`UNUSED`]. The last table is
    /// not padded, since the kernels never read its padding.
    fn join(self, offsets: &Tables<usize>) -> Vec<i32> {
        let mut joined = self.slots;
        joined.resize(offsets.first_parts, UNUSED);
        joined.extend(self.first_parts);
        joined.resize(offsets.tiles, UNUSED);
        joined.extend(self.tiles);
        joined.resize(offsets.pages, UNUSED);
        joined.extend(self.pages);
        joined
    }
}

impl TritonCache {
    pub(crate) fn new(shape: CacheShape) -> Result<Self> {
        let [heads, groups, _] = shape.heads;
        let (_, device) = shape.options;
        let limits = TileLimits {
            max_tokens: (TILE_ROWS / (heads / groups) as usize).max(1),
            target_tiles: if device.is_cuda() { TILES_ON_GPU } else { TILES_ON_CPU },
        };
        let mut cache = Self {
            tensors: PageTensors::new(shape)?,
            limits,
            fixed_buffer: Tensor::new(),
            tables: Tables::default(),
            parts: 0,
        };

        let capacity = cache.replay_capacity(MOST_REPLAYED_TOKENS);
        let length = cache.table_lengths(MOST_REPLAYED_TOKENS, capacity).buffer_length();
        cache.fixed_buffer = Tensor::f_zeros([length as i64], (Kind::Int, device))?;
        Ok(cache)
    }

    /// The room that every replayable step of `tokens` tokens is given. A step needs more only if
    /// its shared prefixes are nested unusually deep.
    fn replay_capacity(&self, tokens: usize) -> Counts {
        let TileLimits { max_tokens, target_tiles } = self.limits;
        Counts {
            tiles: 3 * tokens + target_tiles,
            parts: 8 * tokens + target_tiles * max_tokens,
            pages: self.tensors.shape.pages * tokens.div_ceil(max_tokens),
        }
    }

    fn table_lengths(&self, tokens: usize, counts: Counts) -> Tables<usize> {
        Tables {
            slots: tokens,
            first_parts: tokens + 1,
            tiles: counts.tiles * self.tile_width(),
            pages: counts.pages,
        }
    }

    /// The length of a tile's row: three entries for its pages, and three for each token.
    fn tile_width(&self) -> usize {
        3 + 3 * self.limits.max_tokens
    }

    /// Builds a step's tables on the host.
    fn encode(&self, spans: &[Span], tiles: &[PageTile]) -> Tables<Vec<i32>> {
        let slots: Vec<i32> = slots(spans).map(|slot| slot as i32).collect();
        let first_parts = first_parts(slots.len(), tiles);

        let mut next_parts = first_parts.clone();
        let mut rows = Vec::new();
        let mut pages = Vec::new();
        for tile in tiles {
            let row_end = rows.len() + self.tile_width();
            rows.extend([pages.len() as i32, tile.pages.len() as i32, tile.first_key as i32]);
            for &(token, position) in &tile.tokens {
                rows.extend([token as i32, position as i32, next_parts[token]]);
                next_parts[token] += 1;
            }
            rows.resize(row_end, UNUSED);
            pages.extend(tile.pages.iter().map(|page| *page as i32));
        }
        Tables { slots, first_parts, tiles: rows, pages }
    }
}

/// The running total of the tokens' parts, `[tokens + 1]`. A token has one part for each tile that
/// it is in.
fn first_parts(tokens: usize, tiles: &[PageTile]) -> Vec<i32> {
    let mut first_parts = vec![0; tokens + 1];
    for tile in tiles {
        for &(token, _) in &tile.tokens {
            first_parts[token + 1] += 1;
        }
    }
    for token in 0..tokens {
        first_parts[token + 1] += first_parts[token];
    }
    first_parts
}

impl KvCache for TritonCache {
    fn copy_page(&mut self, from: u32, to: u32) {
        self.tensors.copy_page(from, to);
    }

    fn begin_step(&mut self, spans: &[Span]) -> bool {
        self.tensors.zero_new_pages(spans);
        let tiles = plan_tiles(place_spans(spans), self.limits);
        let host_tables = self.encode(spans, &tiles);
        let tokens = host_tables.slots.len();

        // A replayable step pads its tables to sizes that depend only on its number of tokens.
        let needed = Counts {
            tiles: tiles.len(),
            parts: host_tables.first_parts[tokens] as usize,
            pages: host_tables.pages.len(),
        };
        let capacity = self.replay_capacity(tokens);
        let is_replayable = tokens <= MOST_REPLAYED_TOKENS && needed.fits_in(capacity);
        let counts = if is_replayable { capacity } else { needed };
        let lengths = self.table_lengths(tokens, counts);
        let offsets = lengths.offsets();

        // All four tables reach the device in one copy.
        let joined = host_tables.join(&offsets);
        let joined_length = joined.len() as i64;
        let buffer = if is_replayable {
            self.fixed_buffer.shallow_clone()
        } else {
            Tensor::empty([joined_length], (Kind::Int, self.fixed_buffer.device()))
        };
        upload_into(&buffer.narrow(0, 0, joined_length), &Tensor::from_slice(&joined));

        let table = |offset: usize, length: usize| buffer.narrow(0, offset as i64, length as i64);
        self.tables = Tables {
            slots: table(offsets.slots, lengths.slots),
            first_parts: table(offsets.first_parts, lengths.first_parts),
            tiles: table(offsets.tiles, lengths.tiles).view([-1, self.tile_width() as i64]),
            pages: table(offsets.pages, lengths.pages),
        };
        self.parts = counts.parts;
        is_replayable
    }

    fn attend(&mut self, layer: usize, queries: &Tensor, own: &KeysValues) -> Tensor {
        let LayerPages { keys, values } = &self.tensors.layers[layer];
        let key_scales = keys.scales.as_ref();
        let value_scales = values.scales.as_ref();
        let Tables { slots, first_parts, tiles, pages } = &self.tables;
        let parts = self.parts as i64;

        let [] = call! {
            c"arc_train::store_pages", &keys.numbers, &values.numbers, key_scales, value_scales,
            &own.keys, &own.values, slots
        };
        // [parts, H, D] and [parts, H]
        let [partials, log_sums] = call! {
            c"arc_train::attend_pages", queries, &keys.numbers, &values.numbers, key_scales,
            value_scales, tiles, pages, parts
        };
        let [out] = call!(c"arc_train::merge_parts", queries, &partials, &log_sums, first_parts);
        out
    }

    fn has_fixed_buffers(&self) -> bool {
        true
    }
}
