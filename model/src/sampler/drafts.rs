//! Draft tokens by n-gram lookup: what followed the last time that the context ended as it does now.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

/// Longest first. Grids of digits repeat any short n-gram, so a match earns half its length.
const LENGTHS: [usize; 3] = [16, 8, 4];

/// The n-grams of a context that only grows.
#[derive(Default)]
pub(super) struct NgramIndex {
    /// Where each one last ended, by its hash. A collision only costs a wrong draft.
    ends: HashMap<u64, usize>,
    /// Those that end before this place are in it.
    indexed: usize,
}

impl NgramIndex {
    /// At most `most` tokens that may follow `ids`.
    pub(super) fn draft(&mut self, ids: &[u32], most: usize) -> Vec<u32> {
        for end in self.indexed..ids.len() {
            self.ends.extend(ngrams(&ids[..end]).map(|(_, hash)| (hash, end)));
        }
        self.indexed = ids.len();
        let found = ngrams(ids).find_map(|(length, hash)| Some((length, *self.ends.get(&hash)?)));
        // A match near the end goes on into its own continuation, as a row of zeros does.
        let following = |(length, end): (usize, usize)| {
            ids[end..].iter().copied().cycle().take(most.min(length / 2)).collect()
        };
        found.map(following).unwrap_or_default()
    }
}

/// The length and hash of each n-gram that `ids` ends with.
fn ngrams(ids: &[u32]) -> impl Iterator<Item = (usize, u64)> {
    LENGTHS.into_iter().filter(|length| *length <= ids.len()).map(|length| {
        let mut hasher = DefaultHasher::new();
        ids[ids.len() - length..].hash(&mut hasher);
        (length, hasher.finish())
    })
}
