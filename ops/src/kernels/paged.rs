//! Attention over a paged KV cache. Each tile of query tokens reads a run of pages once, and a
//! token's results from its tiles are then merged by their log-sums.

use crate::kernels::aligned::Aligned;
use crate::kernels::attention::{Heads, Partial, attend_blocks};
use crate::kernels::cpu::{Bf16, Kernels, WIDTH_STEP};
use crate::kernels::fp32::Fp32Kernels;
use crate::kernels::lanes::{Lanes, starts};
use crate::kernels::memory::{BLOCK, read_block, write_token};
use crate::kernels::product::ROW_STEP;
use crate::kernels::threads::{each, in_parallel};

pub const PAGE_TOKENS: usize = BLOCK;

/// One layer's pages in bf16, laid out for the products. A page is allocated when first written.
pub struct Pages {
    shape: Heads,
    pages: Vec<Aligned<Bf16>>,
}

/// Query tokens that attend to the same run of pages.
#[derive(Clone, Debug)]
pub struct PageTile {
    pub pages: Vec<u32>,
    /// The position of the first key in them.
    pub first_key: usize,
    /// Each token's place in the step, and its position in its sequence.
    pub tokens: Vec<(usize, usize)>,
}

impl Pages {
    pub fn new(shape: Heads) -> Self {
        assert!(shape.size.is_multiple_of(WIDTH_STEP));
        Self { shape, pages: Vec::new() }
    }

    /// Stores tokens, each `[G, D]`, at slots that count the tokens of all pages.
    pub fn store(&mut self, slots: &[usize], keys: &[Bf16], values: &[Bf16]) {
        let Heads { groups, size, .. } = self.shape;
        let tokens = keys.chunks(groups * size).zip(values.chunks(groups * size));
        for (slot, (keys, values)) in slots.iter().zip(tokens) {
            write_token(self.page_mut(slot / BLOCK), slot % BLOCK, size, keys, values);
        }
    }

    pub fn copy(&mut self, from: usize, to: usize) {
        *self.page_mut(to) = self.pages[from].clone();
    }

    fn page_mut(&mut self, page: usize) -> &mut Aligned<Bf16> {
        while self.pages.len() <= page {
            self.pages.push(Aligned::zeros(2 * self.shape.groups * self.shape.size * BLOCK));
        }
        &mut self.pages[page]
    }
}

impl PageTile {
    /// The rows of one group's heads, padded with zeros to `step`, and how many keys each sees.
    #[inline(always)]
    fn rows<T: Copy + Default>(
        &self,
        shape: Heads,
        group: usize,
        queries: &[T],
        step: usize,
    ) -> (Aligned<T>, Vec<usize>) {
        let (shared, size) = (shape.heads / shape.groups, shape.size);
        let mut rows = Aligned::zeros((self.tokens.len() * shared).next_multiple_of(step) * size);
        let mut sights = Vec::with_capacity(self.tokens.len() * shared);
        for (rows, &(token, position)) in rows.chunks_mut(shared * size).zip(&self.tokens) {
            let first = (token * shape.heads + group * shared) * size;
            rows.copy_from_slice(&queries[first..][..shared * size]);
            let sight = (position + 1).saturating_sub(self.first_key).min(self.pages.len() * BLOCK);
            sights.extend(std::iter::repeat_n(sight, shared));
        }
        (rows, sights)
    }
}

impl Kernels {
    /// Attends `queries`, `[T, H, D]`, into `out`.
    pub fn attend_pages(
        self,
        pages: &Pages,
        tiles: &[PageTile],
        queries: &[Bf16],
        out: &mut [Bf16],
    ) {
        let shape = pages.shape;
        let mut partials = Partials::new(shape, tiles, queries.len());
        each!(self, partials.pieces(tiles), |(tile, group, partial)| {
            let block = |page: &u32| read_block(&pages.pages[*page as usize], group, shape.size);
            let blocks: Vec<_> = tile.pages.iter().map(block).collect();
            let (rows, sights) = tile.rows(shape, group, queries, ROW_STEP);
            *partial = Some(attend_blocks(shape, &rows, &sights, &blocks));
        });
        each!(self, out.chunks_mut(shape.heads * shape.size).enumerate(), |(token, out)| {
            let mut merged = vec![0.0; out.len()];
            partials.merge(token, &mut merged);
            for at in starts(out.len()) {
                Lanes::load(&merged[at..]).narrow(&mut out[at..]);
            }
        });
    }
}

impl Fp32Kernels {
    /// The same over keys and values that are `[G, pages, PAGE_TOKENS, D]` each. A token that is
    /// in no tile gets zeros.
    pub fn attend_pages(
        self,
        shape: Heads,
        keys_and_values: [&[f32]; 2],
        tiles: &[PageTile],
        queries: &[f32],
        out: &mut [f32],
    ) {
        let (per_group, per_page) = (keys_and_values[0].len() / shape.groups, BLOCK * shape.size);
        let mut partials = Partials::new(shape, tiles, queries.len());
        in_parallel(partials.pieces(tiles), |(tile, group, partial)| {
            let block = |page: &u32| {
                let first = group * per_group + *page as usize * per_page;
                keys_and_values.map(|all| &all[first..][..per_page])
            };
            let (rows, sights) = tile.rows(shape, group, queries, 1);
            let blocks = tile.pages.iter().map(block);
            *partial = Some(self.attend_blocks(shape.size, &rows, &sights, blocks));
        });
        for (token, out) in out.chunks_mut(shape.heads * shape.size).enumerate() {
            partials.merge(token, out);
        }
    }
}

/// The results of a step's tiles.
struct Partials {
    shape: Heads,
    /// By tile and group.
    all: Vec<Option<Partial>>,
    /// For each token, its tiles and its place in each.
    places: Vec<Vec<(usize, usize)>>,
}

impl Partials {
    fn new(shape: Heads, tiles: &[PageTile], numbers: usize) -> Self {
        let mut places = vec![Vec::new(); numbers / (shape.heads * shape.size)];
        for (index, tile) in tiles.iter().enumerate() {
            for (place, &(token, _)) in tile.tokens.iter().enumerate() {
                places[token].push((index, place));
            }
        }
        Self { shape, all: (0..tiles.len() * shape.groups).map(|_| None).collect(), places }
    }

    fn pieces<'a>(
        &'a mut self,
        tiles: &'a [PageTile],
    ) -> impl Iterator<Item = (&'a PageTile, usize, &'a mut Option<Partial>)> + Send {
        let groups = self.shape.groups;
        self.all
            .iter_mut()
            .enumerate()
            .map(move |(at, own)| (&tiles[at / groups], at % groups, own))
    }

    /// Sets `out`, `[H, D]`, to the token's attention.
    #[inline(always)]
    fn merge(&self, token: usize, out: &mut [f32]) {
        let Heads { heads, groups, size } = self.shape;
        let shared = heads / groups;
        for (head, out) in out.chunks_mut(size).enumerate() {
            let parts = self.places[token].iter().filter_map(|&(tile, place)| {
                let partial = self.all[tile * groups + head / shared].as_ref()?;
                let row = place * shared + head % shared;
                Some((partial.state[row], &partial.sums[row * size..][..size]))
            });
            let peak = parts.clone().map(|((peak, _), _)| peak).fold(f32::MIN, f32::max);
            let total: f32 =
                parts.clone().map(|((own, total), _)| total * (own - peak).exp2()).sum();
            out.fill(0.0);
            for ((own, _), sums) in parts {
                let weight = (own - peak).exp2() / total;
                out.iter_mut().zip(sums).for_each(|(out, sum)| *out += weight * sum);
            }
        }
    }
}
