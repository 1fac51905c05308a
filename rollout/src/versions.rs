//! Records which version of the adapter sampled each token. In asynchronous RL the adapter can be
//! replaced in the middle of an episode.

use serde::Serialize;

/// The adapter version of each of an episode's sampled tokens, run-length encoded.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Versions(Vec<(u64, usize)>);

impl Versions {
    /// Records that `version` has sampled the next `tokens` tokens.
    pub fn push(&mut self, version: u64, tokens: usize) {
        match self.0.last_mut() {
            Some((last_version, count)) if *last_version == version => *count += tokens,
            _ if tokens > 0 => self.0.push((version, tokens)),
            _ => {}
        }
    }

    /// Each run in order: a version, and the number of consecutive tokens that it sampled.
    pub fn runs(&self) -> &[(u64, usize)] {
        &self.0
    }
}
