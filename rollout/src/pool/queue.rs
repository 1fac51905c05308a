//! What the episode pool pulls its work from.

use anyhow::Result;

use crate::env::EpisodeSpec;
use crate::episode_loop::EpisodeLoop;
use crate::policy::Policy;
use crate::retry::with_retries;
use crate::trajectory::Trajectory;

/// Decides which episodes are played. RL, evaluation and `submit` differ only in their queue.
pub trait EpisodeQueue: Sync {
    /// The next episode that may start now. `None` need not be final: the pool asks again whenever
    /// an episode has finished. It calls this on one thread at a time.
    fn next(&self) -> Result<Option<Box<dyn Ticket + '_>>>;

    /// The number of episodes that it will hand out, if that is known from the start.
    fn total(&self) -> Option<usize> {
        None
    }

    /// Called once a failure has ended the job, for a queue that does not want the pool to wait for
    /// the episodes that are under way.
    fn abandon(&self) {}
}

/// One episode that a queue has handed out, and the way to hand its result back.
pub trait Ticket: Send {
    fn spec(&self) -> EpisodeSpec<'_>;

    /// The episodes whose rewards are computed together with this one's. `None` if it is alone.
    fn group(&self) -> Option<RewardGroup> {
        None
    }

    /// Plays the episode, again if it fails. `slot` is its place in a wave.
    fn play(&self, episodes: EpisodeLoop, policy: &dyn Policy, slot: usize) -> Result<Trajectory> {
        with_retries(|| episodes.play_unscored(policy, self.spec(), slot))
    }

    /// What it means for the job if the episode has failed.
    fn failure_weight(&self) -> FailureWeight {
        FailureWeight::Counts
    }

    /// Takes the episode with its reward, or `None` if it failed through no fault of the model's.
    fn finish(self: Box<Self>, episode: Option<Trajectory>) -> Result<()>;
}

/// The group of an episode, for reward functions that are given a whole group at once.
#[derive(Clone, Copy)]
pub struct RewardGroup {
    /// Tells the group from all others that are under way.
    pub key: (u64, u64),
    pub size: usize,
    /// This episode's position in the group.
    pub position: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FailureWeight {
    /// The job ends if too many of its episodes fail.
    Counts,
    /// The episode is left out, but says nothing new about the job's health.
    Forgiven,
    /// The episode is no longer wanted, so the failure is not even reported.
    Ignored,
}
