use anyhow::Result;
use arc_data::traces::Turn;

use crate::env::Env;
use crate::segment::Segment;
use crate::versions::Versions;

/// Something that writes turns: a model being sampled, or a teacher.
pub trait Policy: Sync {
    /// The most episodes that it can play at once.
    fn concurrency(&self) -> usize;

    fn start(&self, episode: EpisodeStart) -> Result<Box<dyn Agent + '_>>;
}

/// What a policy is told of an episode. It learns of the task only through the prompt.
#[derive(Clone, Copy)]
pub struct EpisodeStart {
    pub seed: u64,
    /// The episode's position in a wave of episodes that are sampled in lockstep, and else 0.
    pub index: usize,
}

/// A policy within one episode.
pub trait Agent {
    /// Called before each turn, for an agent that needs more of the environment than its text.
    fn observe(&mut self, _env: &mut dyn Env, _segment: &Segment) -> Result<()> {
        Ok(())
    }

    /// The next turn, in at most `max_tokens` tokens. An `Err` is a failure of ours.
    fn reply(&mut self, segment: &Segment, max_tokens: usize) -> Result<Reply>;

    /// The next call of [`Agent::reply`] has a new context. A sampler takes a new seed here, as
    /// draws that a context depends on must not be used again in it.
    fn next_segment(&mut self) {}

    /// Which versions of the adapter have sampled its tokens, if that can change within an episode.
    fn versions(&self) -> Versions {
        Versions::default()
    }
}

#[derive(Clone, Debug)]
pub enum Reply {
    /// In the student's vocabulary. If the last is none of the format's stop ids, the turn was
    /// cut off.
    Sampled {
        /// Kept exactly as they are.
        ids: Vec<u32>,
        logprobs: Vec<f32>,
    },
    /// As text. It is rendered, and so counted, in the student's tokens.
    Written { turn: Turn, was_cut: bool },
}
