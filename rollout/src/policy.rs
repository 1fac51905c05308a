use std::any::Any;

use anyhow::{Context, Result};
use arc_traces::Turn;

use crate::puzzles::seeded::SeededPuzzle;
use crate::segment::Segment;
use crate::versions::Versions;

/// Something that writes turns: a model being sampled, or a teacher. Implement
/// [`Policy::concurrency`] and [`Policy::start`].
pub trait Policy: Sync {
    fn concurrency(&self) -> usize;

    /// Starts an episode. The default serves policies that were written for `begin`.
    #[expect(deprecated)]
    fn start<'a>(&'a self, episode: EpisodeStart<'a>) -> Result<Box<dyn Agent + 'a>> {
        let puzzle = episode.input.downcast_ref().context("this policy plays only puzzles")?;
        self.begin(&SeededPuzzle { task_id: episode.task_id, puzzle, seed: episode.seed })
    }

    #[deprecated(note = "use `start`, which serves any environment")]
    fn begin<'a>(&'a self, episode: &SeededPuzzle<'a>) -> Result<Box<dyn Agent + 'a>> {
        let SeededPuzzle { task_id, puzzle, seed } = *episode;
        self.start(EpisodeStart { task_id, input: puzzle, seed, index: 0 })
    }
}

/// What a policy is told of an episode. It is given no answers.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct EpisodeStart<'a> {
    /// Not for the model to see, as it can name the rule.
    pub task_id: &'a str,
    /// [`crate::EnvBuilder::input`]
    pub input: &'a dyn Any,
    pub seed: u64,
    /// Its place among the episodes that are played together.
    pub index: usize,
}

/// A policy within one episode.
pub trait Agent {
    /// Gets [`crate::Env::observation`] before each turn, for an agent that needs more than text.
    fn observe(&mut self, _observation: &dyn Any) {}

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
