use arc_model::Row;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sample {
    pub ids: Vec<u32>,
    /// Each token's weight in the loss. A token with weight 0 is only read.
    pub weights: Vec<f32>,
    /// For RL. Without it, the weighted tokens are imitated.
    pub reinforcement: Option<Reinforcement>,
}

/// What RL adds to a sample. The lists have an entry for each token whose weight is not 0.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reinforcement {
    /// How much better the episode was than the others of its group.
    pub advantage: f32,
    pub sampler_logprobs: Vec<f32>,
    /// The trainer's own, before any update on this batch. `None` if this update is the first.
    pub old_logprobs: Option<Vec<f32>>,
    /// Those of the policy that a KL term holds this one near, if there is such a term.
    pub reference_logprobs: Option<Vec<f32>>,
}

impl Sample {
    /// The places of the tokens that are trained.
    pub(crate) fn targets(&self) -> impl DoubleEndedIterator<Item = usize> {
        (1..self.ids.len()).filter(|&place| self.weights[place] != 0.0)
    }

    /// The sum of the targets' weights.
    pub(crate) fn weight(&self) -> f64 {
        self.targets().map(|place| f64::from(self.weights[place])).sum()
    }

    /// The part from `start` to the last target. What follows that cannot affect the loss.
    pub(crate) fn row(&self, start: usize) -> Row<'_> {
        let end = self.targets().next_back().map_or(start, |last| last + 1);
        Row { ids: &self.ids[start..end], targets: self.targets().map(|t| t - start).collect() }
    }
}
