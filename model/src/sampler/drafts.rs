//! Draft tokens for speculative decoding, by n-gram lookup ("prompt lookup"). If the context's last
//! few tokens have appeared before, the draft is what followed them then.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

/// The lengths of the n-grams that are looked up, longest first. Grids of digits repeat any short
/// n-gram by chance, so a match earns a draft of only half its length.
const NGRAM_LENGTHS: [usize; 3] = [16, 8, 4];

/// The n-grams of a context that only grows.
#[derive(Default)]
pub(super) struct NgramIndex {
    /// By an n-gram's hash, the index just after its last appearance. A collision only costs a
    /// wrong draft.
    ends: HashMap<u64, usize>,
    /// The context's length at the last call. The n-grams that end before that are in `ends`.
    indexed: usize,
}

impl NgramIndex {
    /// At most `max_tokens` tokens that may follow `ids`.
    pub(super) fn draft(&mut self, ids: &[u32], max_tokens: usize) -> Vec<u32> {
        for end in self.indexed..ids.len() {
            for (_, hash) in final_ngrams(&ids[..end]) {
                self.ends.insert(hash, end);
            }
        }
        self.indexed = ids.len();

        for (length, hash) in final_ngrams(ids) {
            if let Some(&end) = self.ends.get(&hash) {
                // A match near the end runs on into its own continuation, as a row of zeros does.
                let continuation = ids[end..].iter().copied().cycle();
                return continuation.take(max_tokens.min(length / 2)).collect();
            }
        }
        Vec::new()
    }
}

/// The length and hash of each n-gram that `ids` ends with, longest first.
fn final_ngrams(ids: &[u32]) -> impl Iterator<Item = (usize, u64)> {
    NGRAM_LENGTHS.into_iter().filter(|length| *length <= ids.len()).map(|length| {
        let mut hasher = DefaultHasher::new();
        ids[ids.len() - length..].hash(&mut hasher);
        (length, hasher.finish())
    })
}
