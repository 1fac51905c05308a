//! The teacher that needs no model: the environment itself writes the turns, for example by searching
//! for a program that solves its puzzle.

use anyhow::{Context, Result};
use arc_data::traces::Turn;

use crate::env::Env;
use crate::policy::{Agent, EpisodeStart, Policy, Reply};
use crate::segment::Segment;

/// The policy of `teacher.api = "search"`. It leaves every turn to [`crate::Env::teacher_turn`].
pub struct BuiltInTeacher;

impl BuiltInTeacher {
    /// The teacher's name in traces and results.
    pub const NAME: &str = "search";
}

impl Policy for BuiltInTeacher {
    fn concurrency(&self) -> usize {
        std::thread::available_parallelism().map_or(1, usize::from)
    }

    fn start(&self, _episode: EpisodeStart) -> Result<Box<dyn Agent + '_>> {
        Ok(Box::new(BuiltInAgent { next_turn: None }))
    }
}

/// Fetches each turn from the environment, and hands the turn to the episode loop.
struct BuiltInAgent {
    next_turn: Option<Turn>,
}

impl Agent for BuiltInAgent {
    fn observe(&mut self, env: &mut dyn Env, segment: &Segment) -> Result<()> {
        self.next_turn = Some(env.teacher_turn(segment)?);
        Ok(())
    }

    fn reply(&mut self, _segment: &Segment, _max_tokens: usize) -> Result<Reply> {
        let turn = self.next_turn.take().context("the environment has not been observed")?;
        Ok(Reply::Written { turn, was_cut: false })
    }
}
