//! Items of earlier releases.
#![expect(deprecated, reason = "each names its successor")]

use anyhow::Result;
use arc_puzzles::Problem;
use arc_rewards::Attempt;
use arc_traces::Conversation;
use serde_json::{Value, json};

use crate::env::{EnvStart, EpisodeSpec};
use crate::parallel::in_parallel;
use crate::policy::Policy;
use crate::puzzles::attempt_of;
use crate::trajectory::{Ending, Outcome, Trajectory};
#[deprecated(note = "renamed")]
pub use crate::{
    cancellation::{CancellationToken as Halt, Cancelled as Halted, FatalError as Hopeless},
    policy::Agent as Player,
    puzzles::{PuzzleRunner as Environment, SeededPuzzle as Game},
    segment::Segment as Transcript,
};

impl Halt {
    #[deprecated(note = "renamed to `cancel`")]
    pub fn raise(&self, signal: Option<usize>) {
        self.cancel(signal);
    }

    #[deprecated(note = "renamed to `reset`")]
    pub fn lower(&self) {
        self.reset();
    }
}

#[deprecated(note = "use `Trajectory`, and `attempt_of`")]
#[derive(Clone, Debug)]
pub struct Episode {
    pub transcript: Transcript,
    pub ending: Ending,
    pub attempt: Attempt,
}

impl TryFrom<Trajectory> for Episode {
    type Error = anyhow::Error;

    fn try_from(new: Trajectory) -> Result<Self> {
        Ok(Self { transcript: new.last().clone(), ending: new.ending, attempt: attempt_of(&new)? })
    }
}

impl Episode {
    pub fn conversation(&self) -> &Conversation {
        &self.transcript.conversation
    }

    pub fn to_record(&self, reward: Option<f64>) -> Value {
        let info = [("attempt".to_owned(), json!(self.attempt))].into_iter().collect();
        let outcome = Outcome { reward, info, ..Outcome::default() };
        let (segments, versions) = (vec![self.transcript.clone()], Default::default());
        Trajectory { segments, ending: self.ending, outcome, versions }.to_record()
    }
}

#[deprecated(note = "use `episodes()` and `task()`")]
impl Environment<'_> {
    pub fn play(&self, policy: &dyn Policy, game: &Game) -> Result<Episode> {
        let (id, puzzle) = (game.task_id.to_owned(), game.puzzle.clone());
        let task = &*self.task(Problem { id, puzzle, answers: None });
        let start = EnvStart { seed: game.seed, ..EnvStart::default() };
        self.episodes().play(policy, EpisodeSpec { task, start }, 0)?.try_into()
    }

    pub fn play_all(
        &self,
        policy: &dyn Policy,
        games: &[Game],
        take: impl FnMut(usize, Result<Episode>) -> Result<()>,
    ) -> Result<()> {
        in_parallel(games.len(), policy.concurrency(), |at| self.play(policy, &games[at]), take)
    }
}
