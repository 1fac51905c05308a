//! Pages under the kernels of `python/arc_train/kernels/paged_attention.py`, which describes the
//! tables. All that varies from step to step is in one buffer, which a CUDA graph can hold.

use anyhow::Result;
use tch::{Kind, Tensor};

use super::cache::{CacheShape, KvCache, MOST_REPLAYED_TOKENS, Span, placed, slots};
use super::plain::PageTensors;
use super::tiles::{TileLimits, tiles};
use crate::attention::KeysValues;
use crate::kernels::PageTile;
use crate::libtorch::call;
use crate::upload::upload_into;

/// The query rows of a tile: its tokens, times the heads that share keys.
const TILE_ROWS: usize = 64;
/// With eight key heads, some eight programs for each of an H100's multiprocessors.
const TILES_ON_GPU: usize = 128;
/// Triton's interpreter runs one program at a time.
const TILES_ON_CPU: usize = 4;
/// Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.
const ALIGNMENT: usize = 4;

pub(crate) struct TritonCache {
    tensors: PageTensors,
    limits: TileLimits,
    /// Holds the tables of replayable steps.
    fixed: Tensor,
    /// The step's slots, first parts, tiles and pages.
    tables: [Tensor; 4],
    parts: usize,
}

/// The sizes of a step's tables.
#[derive(Clone, Copy)]
struct Sizes {
    tiles: usize,
    parts: usize,
    pages: usize,
}

impl TritonCache {
    pub(crate) fn new(shape: CacheShape) -> Result<Self> {
        let CacheShape { heads: [heads, groups, _], options: (_, device), .. } = shape;
        let tokens = (TILE_ROWS / (heads / groups) as usize).max(1);
        let wanted = if device.is_cuda() { TILES_ON_GPU } else { TILES_ON_CPU };
        let mut cache = Self {
            tensors: PageTensors::new(shape)?,
            limits: TileLimits { tokens, wanted },
            fixed: Tensor::new(),
            tables: Default::default(),
            parts: 0,
        };
        let lengths = cache.lengths(MOST_REPLAYED_TOKENS, cache.fixed_sizes(MOST_REPLAYED_TOKENS));
        let numbers: usize = lengths.iter().map(|length| length.next_multiple_of(ALIGNMENT)).sum();
        cache.fixed = Tensor::f_zeros([numbers as i64], (Kind::Int, device))?;
        Ok(cache)
    }

    /// Room for a step of so many tokens, unless its prefixes are nested unusually deep.
    fn fixed_sizes(&self, tokens: usize) -> Sizes {
        let TileLimits { tokens: each, wanted } = self.limits;
        Sizes {
            tiles: 3 * tokens + wanted,
            parts: 8 * tokens + wanted * each,
            pages: self.tensors.shape.pages * tokens.div_ceil(each),
        }
    }

    fn lengths(&self, tokens: usize, sizes: Sizes) -> [usize; 4] {
        [tokens, tokens + 1, sizes.tiles * self.tile_width(), sizes.pages]
    }

    fn tile_width(&self) -> usize {
        3 + 3 * self.limits.tokens
    }

    /// The first parts, the tiles and the pages.
    fn encode(&self, tokens: usize, tiles: &[PageTile]) -> [Vec<i32>; 3] {
        let mut first_parts = vec![0; tokens + 1];
        tiles
            .iter()
            .flat_map(|tile| &tile.tokens)
            .for_each(|(token, _)| first_parts[token + 1] += 1);
        (0..tokens).for_each(|token| first_parts[token + 1] += first_parts[token]);
        let (mut next_parts, mut rows, mut pages) = (first_parts.clone(), Vec::new(), Vec::new());
        for tile in tiles {
            let end = rows.len() + self.tile_width();
            rows.extend(
                [pages.len(), tile.pages.len(), tile.first_key].map(|number| number as i32),
            );
            for &(token, position) in &tile.tokens {
                rows.extend([token as i32, position as i32, next_parts[token]]);
                next_parts[token] += 1;
            }
            rows.resize(end, -1);
            pages.extend(tile.pages.iter().map(|page| *page as i32));
        }
        [first_parts, rows, pages]
    }
}

impl KvCache for TritonCache {
    fn copy_page(&mut self, from: u32, to: u32) {
        self.tensors.copy_page(from, to);
    }

    fn begin_step(&mut self, spans: &[Span]) -> bool {
        self.tensors.prepare(spans);
        let slots: Vec<i32> = slots(spans).map(|slot| slot as i32).collect();
        let (tokens, tiles) = (slots.len(), tiles(placed(spans), self.limits));
        let [first_parts, rows, pages] = self.encode(tokens, &tiles);
        let needed =
            Sizes { tiles: tiles.len(), parts: first_parts[tokens] as usize, pages: pages.len() };
        let room = self.fixed_sizes(tokens);
        let is_replayable = tokens <= MOST_REPLAYED_TOKENS
            && needed.tiles <= room.tiles
            && needed.parts <= room.parts
            && needed.pages <= room.pages;
        let sizes = if is_replayable { room } else { needed };

        // Each table is padded with -1, but for the last, whose padding is never read.
        let lengths = self.lengths(tokens, sizes);
        let (mut numbers, mut starts) = (Vec::new(), [0; 4]);
        for (index, table) in [slots, first_parts, rows, pages].into_iter().enumerate() {
            if index > 0 {
                starts[index] =
                    (starts[index - 1] + lengths[index - 1]).next_multiple_of(ALIGNMENT);
            }
            numbers.resize(starts[index], -1);
            numbers.extend(table);
        }
        let count = numbers.len() as i64;
        let buffer = match is_replayable {
            true => self.fixed.shallow_clone(),
            false => Tensor::empty([count], (Kind::Int, self.fixed.device())),
        };
        upload_into(&buffer.narrow(0, 0, count), &Tensor::from_slice(&numbers));
        self.tables =
            std::array::from_fn(|at| buffer.narrow(0, starts[at] as i64, lengths[at] as i64));
        self.tables[2] = self.tables[2].view([-1, self.tile_width() as i64]);
        self.parts = sizes.parts;
        is_replayable
    }

    fn attend(&mut self, layer: usize, queries: &Tensor, own: &KeysValues) -> Tensor {
        let KeysValues { keys, values } = &self.tensors.layers[layer];
        let ([slots, first_parts, tiles, pages], parts) = (&self.tables, self.parts as i64);
        let [] = call!(c"arc_train::store_pages", keys, values, &own.keys, &own.values, slots);
        let [sums, log_sums] =
            call!(c"arc_train::attend_pages", queries, keys, values, tiles, pages, parts);
        let [out] = call!(c"arc_train::merge_parts", queries, &sums, &log_sums, first_parts);
        out
    }

    fn has_fixed_buffers(&self) -> bool {
        true
    }
}
