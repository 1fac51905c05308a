//! The interface between the episode loop and whatever writes the turns.

use anyhow::Result;
use arc_data::traces::Turn;

use crate::admission::GroupHint;
use crate::env::Env;
use crate::segment::Segment;
use crate::versions::Versions;

/// Something that writes turns: a model being sampled, or a teacher.
pub trait Policy: Sync {
    /// The most episodes that the policy can play at once.
    fn concurrency(&self) -> usize;

    /// Makes the agent that plays one episode. A sampler waits here until it has room.
    fn start(&self, episode: EpisodeStart) -> Result<Box<dyn Agent + '_>>;
}

/// What a policy is told of an episode. The policy learns of the task only through the prompt.
#[derive(Clone, Copy)]
pub struct EpisodeStart {
    pub seed: u64,
    /// The episode's position in a wave of episodes that are sampled in lockstep. Otherwise 0.
    pub index: usize,
    /// The episode's group, if the other episodes of the group start right before or after it.
    pub group: Option<GroupHint>,
}

/// A policy within one episode.
pub trait Agent {
    /// Called before each turn, for an agent that needs more of the environment than its text.
    fn observe(&mut self, _env: &mut dyn Env, _segment: &Segment) -> Result<()> {
        Ok(())
    }

    /// The next turn, in at most `max_tokens` tokens. An `Err` is a failure of the infrastructure.
    fn reply(&mut self, segment: &Segment, max_tokens: usize) -> Result<Reply>;

    /// Announces that the next call of [`Agent::reply`] has a new context. A sampler must take a new
    /// seed here: the context depends on earlier random draws, so reusing them would bias sampling.
    fn next_segment(&mut self) {}

    /// Which versions of the adapter have sampled the agent's tokens, if the adapter can change within
    /// an episode.
    fn versions(&self) -> Versions {
        Versions::default()
    }
}

/// One turn of an agent.
#[derive(Clone, Debug)]
pub enum Reply {
    /// A turn as token ids in the student's vocabulary. The turn was cut off unless the last id is one
    /// of the chat format's stop ids.
    Sampled {
        /// The ids are trained on exactly as they are, and never encoded again.
        ids: Vec<u32>,
        /// The sampler's log-probability of each id.
        logprobs: Vec<f32>,
    },
    /// A turn as text, such as a teacher's. The loop renders the turn in the student's chat format,
    /// and counts those tokens against the budget.
    Written { turn: Turn, was_cut: bool },
}
