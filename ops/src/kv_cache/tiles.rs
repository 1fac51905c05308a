//! Divides a step's attention into tiles. Sequences that begin with the same pages have their
//! tokens in the same tiles there, so those pages are read once, whatever the size of the group.

use super::cache::Span;
use crate::kernels::{PAGE_TOKENS, PageTile};

/// A run of pages is not split into pieces shorter than this.
const FEWEST_PAGES: usize = 4;

#[derive(Clone, Copy)]
pub(crate) struct TileLimits {
    pub(crate) tokens: usize,
    /// Long runs of pages are split until there are about this many tiles, to fill a GPU.
    pub(crate) wanted: usize,
}

/// Each span comes with the place of its first token in the step.
pub(crate) fn tiles<'a>(
    spans: impl Iterator<Item = (usize, &'a Span)>,
    limits: TileLimits,
) -> Vec<PageTile> {
    let mut spans: Vec<_> = spans.collect();
    spans.sort_by_key(|(_, span)| &span.pages);
    let mut whole = Vec::new();
    add_tiles(&spans, 0, limits.tokens, &mut whole);

    let reads: usize = whole.iter().map(|tile| tile.pages.len()).sum();
    let most_pages = reads.div_ceil(limits.wanted).max(FEWEST_PAGES);
    let mut tiles = Vec::new();
    for PageTile { pages, first_key, tokens } in whole {
        let each = pages.len().div_ceil(pages.len().div_ceil(most_pages));
        for (pages, first_key) in pages.chunks(each).zip((first_key..).step_by(each * PAGE_TOKENS))
        {
            tiles.push(PageTile { pages: pages.to_vec(), first_key, tokens: tokens.clone() });
        }
    }
    // The longest start first, so that the last to finish are short.
    tiles.sort_by_key(|tile| std::cmp::Reverse(tile.pages.len()));
    tiles
}

/// For sorted spans whose first `depth` pages are the same, and have their tiles.
fn add_tiles(
    spans: &[(usize, &Span)],
    depth: usize,
    most_tokens: usize,
    tiles: &mut Vec<PageTile>,
) {
    for group in spans.chunk_by(|a, b| a.1.pages.get(depth) == b.1.pages.get(depth)) {
        let (first, last) = (&group[0].1.pages, &group[group.len() - 1].1.pages);
        let common = first.iter().zip(last).take_while(|(a, b)| a == b).count();
        if common == depth {
            continue;
        }
        let tokens = group.iter().flat_map(|&(place, span)| (place..).zip(span.positions()));
        for tokens in tokens.collect::<Vec<_>>().chunks(most_tokens) {
            let seen = tokens.iter().map(|(_, position)| position / PAGE_TOKENS + 1).max();
            let pages = first[depth..seen.unwrap_or(0).clamp(depth + 1, common)].to_vec();
            tiles.push(PageTile { pages, first_key: depth * PAGE_TOKENS, tokens: tokens.to_vec() });
        }
        add_tiles(group, common, most_tokens, tiles);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kv_cache::placed;

    #[test]
    fn groups_of_unequal_sizes_read_each_page_once() {
        // One page for all, then prompts of 9, 3 and 6 pages, then two pages for each sequence.
        let (mut spans, mut next) = (Vec::new(), 100);
        for (prompt, members) in [(1..10, 7), (10..13, 1), (13..19, 3)] {
            for _ in 0..members {
                let pages: Vec<u32> = (0..1).chain(prompt.clone()).chain(next..next + 2).collect();
                spans.push(Span { before: pages.len() * PAGE_TOKENS - 9, tokens: 1, pages });
                next += 2;
            }
        }
        let tiles = tiles(placed(&spans), TileLimits { tokens: 12, wanted: 128 });
        let mut read: Vec<u32> = tiles.iter().flat_map(|tile| tile.pages.clone()).collect();
        read.sort_unstable();
        assert_eq!(read, (0..19).chain(100..122).collect::<Vec<_>>());
    }
}
