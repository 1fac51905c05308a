//! Plays plain puzzles and programming requests directly, without a config's `[env]` or any user code.

use anyhow::Result;
use arc_data::puzzles::Problem;
use arc_masking::ChatFormat;
use arc_rollout::{Agent, Budget, CancellationToken, Ending, EpisodeLoop, Segment};
use arc_sandbox::{Sandbox, Start};

use super::assignment::{Assignment, Review};
use super::env::PuzzleEnvBuilder;
use super::tools::Tools;
use crate::harness::Harness;

/// Everything that is needed to play puzzles, except for a policy.
#[derive(Clone)]
pub struct PuzzleRunner<'a> {
    pub harness: Harness,
    pub budget: Budget,
    /// The student's format, in which the budget is counted.
    pub format: &'a ChatFormat,
    pub sandbox: &'a Sandbox,
    /// Cancels episodes between turns.
    pub halt: &'a CancellationToken,
}

impl<'a> PuzzleRunner<'a> {
    /// The loop that plays the result of [`PuzzleRunner::task`].
    pub fn episodes(&self) -> EpisodeLoop<'a> {
        EpisodeLoop::new(self.format, self.budget, self.halt)
    }

    /// The builder that makes an environment for each episode of `problem`.
    pub fn task(&self, problem: impl Into<Problem>) -> PuzzleEnvBuilder<'a> {
        PuzzleEnvBuilder {
            problem: problem.into(),
            harness: self.harness.clone(),
            sandbox: self.sandbox,
        }
    }

    /// Plays a programming request that is not a puzzle, with only the `python` tool. An answer that
    /// `review` finds fault with is sent back to the model.
    pub fn assign(
        &self,
        agent: Box<dyn Agent + '_>,
        request: String,
        seed: u64,
        review: Review,
    ) -> Result<(Segment, Ending)> {
        let harness = Harness::default();
        let start = Start { seed, ..Start::default() };
        let test_count = 0;
        let tools = Tools::new(&harness, self.sandbox, start, test_count);

        let env = Assignment { request, tools, review };
        let episode = self.episodes().run(agent, Box::new(env))?;
        Ok((episode.last().clone(), episode.ending))
    }
}
