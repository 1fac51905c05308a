use anyhow::Result;
use arc_data::puzzles::Problem;
use arc_masking::ChatFormat;
use arc_rollout::{Agent, Budget, CancellationToken, Ending, EpisodeLoop, Segment};
use arc_sandbox::{Sandbox, Start};

use super::assignment::{Assignment, Review};
use super::env::PuzzleEnvBuilder;
use super::tools::Tools;
use crate::harness::Harness;

/// All that playing puzzles takes, but for a policy.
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

    pub fn task(&self, problem: impl Into<Problem>) -> PuzzleEnvBuilder<'a> {
        PuzzleEnvBuilder {
            problem: problem.into(),
            harness: self.harness.clone(),
            sandbox: self.sandbox,
        }
    }

    /// Plays a request that is no puzzle, with the Python tool and nothing else.
    pub fn assign(
        &self,
        agent: Box<dyn Agent + '_>,
        request: String,
        seed: u64,
        review: Review,
    ) -> Result<(Segment, Ending)> {
        let harness = Harness::default();
        let tools = Tools::new(&harness, self.sandbox, Start { seed, ..Start::default() }, 0);
        let episode =
            self.episodes().run(agent, Box::new(Assignment { request, tools, review }))?;
        Ok((episode.last().clone(), episode.ending))
    }
}
