//! The votes on one task.

use std::collections::BTreeMap;

use arc_rewards::{Attempt, Choice, Guesses, agreement};

use crate::journal::Effort;
use crate::rl::Tuning;

#[derive(Default)]
pub(crate) struct Tally {
    pub(super) test_inputs: usize,
    /// By their numbers, with their grids turned back. `None` is lost to a failure of ours.
    pub(super) episodes: BTreeMap<usize, Option<(Attempt, Effort)>>,
    /// The search teacher's, if it fits the examples.
    pub(super) search: Option<Attempt>,
    pub(crate) tuning: Option<Tuning>,
    /// Its prompt leaves no room for an answer.
    pub(crate) is_too_long: bool,
}

/// `most` leaves out the episodes from that number on.
impl Tally {
    pub(crate) fn guesses(&self, most: usize) -> Guesses {
        Choice::Vote.choose(&Vec::from_iter(self.attempts(most)), self.test_inputs)
    }

    pub(crate) fn agreement(&self, most: usize) -> usize {
        let fitting = self.attempts(most).filter(|attempt| attempt.train_fit);
        agreement(&Vec::from_iter(fitting), self.test_inputs)
    }

    pub(crate) fn efforts(&self, most: usize) -> impl Iterator<Item = Effort> {
        self.played(most).map(|(_, effort)| *effort)
    }

    /// A training without an update leaves the checkpoint as it is.
    pub(crate) fn is_tuned(&self) -> bool {
        self.tuning.as_ref().is_some_and(|tuning| tuning.updates > 0)
    }

    pub(crate) fn failed(&self) -> usize {
        self.episodes.values().filter(|episode| episode.is_none()).count()
    }

    /// The search is last, so the model wins a tie.
    fn attempts(&self, most: usize) -> impl Iterator<Item = &Attempt> {
        self.played(most).map(|(attempt, _)| attempt).chain(&self.search)
    }

    fn played(&self, most: usize) -> impl Iterator<Item = &(Attempt, Effort)> {
        self.episodes.range(..most).filter_map(|(_, episode)| episode.as_ref())
    }
}
