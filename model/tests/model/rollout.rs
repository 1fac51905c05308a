//! A record of a sampled rollout, and prompts to sample from, for the tests of the sampler.

use arc_model::{Completion, Row};

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Rollout {
    /// The prompt, and then each turn with the context that followed it.
    pub(crate) ids: Vec<u32>,
    /// The indices in `ids` of the sampled tokens.
    pub(crate) sampled_at: Vec<usize>,
    /// The sampler's log-probability of each sampled token.
    pub(crate) logprobs: Vec<f32>,
}

impl Rollout {
    pub(crate) fn new(prompt: Vec<u32>) -> Self {
        Self { ids: prompt, ..Self::default() }
    }

    pub(crate) fn add_turn(&mut self, completion: Completion) {
        let start = self.ids.len();
        self.sampled_at.extend(start..start + completion.ids.len());
        self.ids.extend(completion.ids);
        self.logprobs.extend(completion.logprobs);
    }

    /// The rollout as the training pass scores it.
    pub(crate) fn row(&self) -> Row<'_> {
        Row { ids: &self.ids, targets: self.sampled_at.clone() }
    }
}

/// Arbitrary tokens below 300. Of two results with the same `salt`, one is a prefix of the other.
pub(crate) fn filler(length: usize, salt: usize) -> Vec<u32> {
    (0..length).map(|i| ((i * i * 7 + i * salt + salt) % 300) as u32).collect()
}
