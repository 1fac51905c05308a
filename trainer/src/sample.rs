//! One training sequence, as the trainer takes it for both SFT and RL.

use arc_model::Row;
use serde::{Deserialize, Serialize};

/// A sequence of tokens. Its *targets* are the tokens that are trained: every token whose weight is
/// not 0, apart from the first token, which nothing predicts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sample {
    pub ids: Vec<u32>,
    /// Each token's weight in the loss. A token with weight 0 is only context.
    pub weights: Vec<f32>,
    /// Present for RL. A sample without this field is trained with cross-entropy.
    pub reinforcement: Option<Reinforcement>,
}

/// What RL adds to a sample. Each list has an entry for each target.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reinforcement {
    /// A token with a positive advantage is made more likely, and one with a negative advantage
    /// less likely.
    pub advantages: Vec<f32>,
    /// The log-probabilities that the sampler reported during the rollout.
    pub sampler_logprobs: Vec<f32>,
    /// The trainer's log-probabilities before any update on this batch. `None` for the first
    /// update, where they equal the current log-probabilities.
    pub old_logprobs: Option<Vec<f32>>,
    /// The reference policy's log-probabilities, if the loss has a KL term.
    pub reference_logprobs: Option<Vec<f32>>,
}

impl Sample {
    /// The positions of the targets in `ids`.
    pub fn targets(&self) -> impl DoubleEndedIterator<Item = usize> {
        (1..self.ids.len()).filter(|&position| self.weights[position] != 0.0)
    }

    /// The sum of the targets' weights.
    pub(crate) fn total_weight(&self) -> f64 {
        self.targets().map(|position| f64::from(self.weights[position])).sum()
    }

    /// The model's input, from position `start` to the last target. Later tokens cannot affect the
    /// loss.
    pub(crate) fn row(&self, start: usize) -> Row<'_> {
        let end = self.targets().next_back().map_or(start, |last_target| last_target + 1);
        let targets = self.targets().map(|position| position - start).collect();
        Row { ids: &self.ids[start..end], targets }
    }
}

/// The number of targets in all of `samples`.
pub(crate) fn count_targets(samples: &[Sample]) -> usize {
    samples.iter().map(|sample| sample.targets().count()).sum()
}
