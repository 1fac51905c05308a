use serde::Serialize;

/// An episode's sampled tokens in order, as runs: an adapter's version, and how many it sampled.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Versions(Vec<(u64, usize)>);

impl Versions {
    pub fn push(&mut self, version: u64, tokens: usize) {
        match self.0.last_mut() {
            Some((last, count)) if *last == version => *count += tokens,
            _ => self.0.extend((tokens > 0).then_some((version, tokens))),
        }
    }

    pub fn runs(&self) -> &[(u64, usize)] {
        &self.0
    }
}
