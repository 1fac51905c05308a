//! Divides a step's paged attention into tiles. A tile is some query tokens, and a run of pages
//! that they all attend to.
//!
//! Sequences that begin with the same pages, such as the rollouts of one prompt, put their tokens
//! into the same tiles for those pages. A shared page is therefore read once for each tile of
//! tokens, and not once for each sequence.

use std::cmp::Reverse;

use super::cache::PlacedSpan;
use crate::kernels::{PAGE_TOKENS, PageTile};

/// A run of at most this many pages is never split.
const UNSPLIT_PAGES: usize = 4;

#[derive(Clone, Copy)]
pub(crate) struct TileLimits {
    /// The most query tokens in a tile.
    pub(crate) max_tokens: usize,
    /// Long runs of pages are split until there are about this many tiles, to fill a GPU.
    pub(crate) target_tiles: usize,
}

/// The tiles that together let each token of `spans` attend to its whole sequence.
pub(crate) fn plan_tiles<'a>(
    spans: impl Iterator<Item = PlacedSpan<'a>>,
    limits: TileLimits,
) -> Vec<PageTile> {
    // Sorting by pages makes neighbours of the spans that share a prefix.
    let mut spans: Vec<PlacedSpan> = spans.collect();
    spans.sort_by_key(|placed| &placed.span.pages);

    let mut unsplit = Vec::new();
    add_tiles(&spans, 0, limits.max_tokens, &mut unsplit);
    let mut tiles = split_long_runs(unsplit, limits.target_tiles);

    // The longest tiles start first, so that the last tiles to finish are short.
    tiles.sort_by_key(|tile| Reverse(tile.pages.len()));
    tiles
}

/// Walks the prefix tree of the sorted `spans`, and adds tiles for each of its branches. The spans
/// must share their first `depth` pages, which already have their tiles.
fn add_tiles(spans: &[PlacedSpan], depth: usize, max_tokens: usize, tiles: &mut Vec<PageTile>) {
    for branch in spans.chunk_by(|a, b| a.span.pages.get(depth) == b.span.pages.get(depth)) {
        // The spans are sorted, so pages that the first and the last share are shared by all.
        let first_pages = &branch[0].span.pages;
        let last_pages = &branch[branch.len() - 1].span.pages;
        let shared = first_pages.iter().zip(last_pages).take_while(|(a, b)| a == b).count();
        if shared == depth {
            // These spans have no further pages.
            continue;
        }

        // Each token's index in the step, and its position in its sequence.
        let branch_tokens: Vec<(usize, usize)> = branch
            .iter()
            .flat_map(|placed| placed.token_indices().zip(placed.span.positions()))
            .collect();
        for tokens in branch_tokens.chunks(max_tokens) {
            // Attention is causal, so the tile ends at the last page that any of its tokens sees.
            let visible = tokens.iter().map(|(_, position)| position / PAGE_TOKENS + 1).max();
            let end = visible.unwrap_or(0).clamp(depth + 1, shared);
            tiles.push(PageTile {
                pages: first_pages[depth..end].to_vec(),
                first_key: depth * PAGE_TOKENS,
                tokens: tokens.to_vec(),
            });
        }
        add_tiles(branch, shared, max_tokens, tiles);
    }
}

/// Splits long runs of pages into even pieces, so that there are about `target_tiles` tiles.
fn split_long_runs(unsplit: Vec<PageTile>, target_tiles: usize) -> Vec<PageTile> {
    let page_reads: usize = unsplit.iter().map(|tile| tile.pages.len()).sum();
    let max_pages = page_reads.div_ceil(target_tiles).max(UNSPLIT_PAGES);

    let mut tiles = Vec::new();
    for tile in unsplit {
        let piece_count = tile.pages.len().div_ceil(max_pages);
        let pages_per_piece = tile.pages.len().div_ceil(piece_count);
        for (piece, pages) in tile.pages.chunks(pages_per_piece).enumerate() {
            tiles.push(PageTile {
                pages: pages.to_vec(),
                first_key: tile.first_key + piece * pages_per_piece * PAGE_TOKENS,
                tokens: tile.tokens.clone(),
            });
        }
    }
    tiles
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kv_cache::{Span, place_spans};

    #[test]
    fn groups_of_unequal_sizes_read_each_page_once() {
        // Every sequence has page 0, then its group's prompt of 9, 3 or 6 pages, and then two pages
        // of its own.
        let mut spans = Vec::new();
        let mut next_page = 100;
        for (prompt_pages, group_size) in [(1..10, 7), (10..13, 1), (13..19, 3)] {
            for _ in 0..group_size {
                let own_pages = next_page..next_page + 2;
                let pages: Vec<u32> = (0..1).chain(prompt_pages.clone()).chain(own_pages).collect();
                spans.push(Span { before: pages.len() * PAGE_TOKENS - 9, tokens: 1, pages });
                next_page += 2;
            }
        }

        let tiles =
            plan_tiles(place_spans(&spans), TileLimits { max_tokens: 12, target_tiles: 128 });

        let mut pages_read: Vec<u32> = tiles.iter().flat_map(|tile| tile.pages.clone()).collect();
        pages_read.sort_unstable();
        assert_eq!(pages_read, (0..19).chain(100..122).collect::<Vec<_>>());
    }
}
