//! The votes on one task, from which its two guesses are chosen by majority voting.

use std::collections::BTreeMap;

use arc_rewards::{Attempt, Choice, Guesses, agreement};

use crate::journal::Effort;
use crate::rl::Tuning;

/// Methods that take `max_episodes` count only the episodes with a lower number, which shows what a
/// smaller budget would have given.
#[derive(Default)]
pub(crate) struct Tally {
    /// The number of the task's test inputs.
    pub(super) test_inputs: usize,
    /// By episode number. `None` is an episode that was lost to a failure of the infrastructure.
    pub(super) episodes: BTreeMap<usize, Option<Vote>>,
    /// The search teacher's attempt, if it fits the examples.
    pub(super) search: Option<Attempt>,
    /// `None` until test-time training on the task has been tried.
    pub(crate) tuning: Option<Tuning>,
    /// The task's prompt leaves no room for an answer.
    pub(crate) is_too_long: bool,
}

/// What one episode contributes.
pub(super) struct Vote {
    /// Its predictions are for the original task: any augmentation has been undone.
    pub(super) attempt: Attempt,
    pub(super) effort: Effort,
}

impl Tally {
    pub(crate) fn guesses(&self, max_episodes: usize) -> Guesses {
        let attempts: Vec<_> = self.attempts(max_episodes).collect();
        Choice::Vote.choose(&attempts, self.test_inputs)
    }

    /// The number of programs that fit the examples and agree on the answer.
    pub(crate) fn agreement(&self, max_episodes: usize) -> usize {
        let attempts = self.attempts(max_episodes);
        let fitting: Vec<_> = attempts.filter(|attempt| attempt.train_fit).collect();
        agreement(&fitting, self.test_inputs)
    }

    /// The cost of each episode that did not fail.
    pub(crate) fn efforts(&self, max_episodes: usize) -> impl Iterator<Item = Effort> {
        self.votes(max_episodes).map(|vote| vote.effort)
    }

    /// Whether test-time training has changed the adapter. Without an update it has not.
    pub(crate) fn is_tuned(&self) -> bool {
        self.tuning.as_ref().is_some_and(|tuning| tuning.updates > 0)
    }

    /// The number of episodes that were lost to failures of the infrastructure.
    pub(crate) fn failed(&self) -> usize {
        self.episodes.values().filter(|vote| vote.is_none()).count()
    }

    /// The search teacher's attempt comes last, so that the model wins a tie.
    fn attempts(&self, max_episodes: usize) -> impl Iterator<Item = &Attempt> {
        self.votes(max_episodes).map(|vote| &vote.attempt).chain(&self.search)
    }

    fn votes(&self, max_episodes: usize) -> impl Iterator<Item = &Vote> {
        self.episodes.range(..max_episodes).filter_map(|(_, vote)| vote.as_ref())
    }
}
