//! Many episodes at once, a thread each, so that the loop itself can be plain blocking code.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::channel;

use anyhow::Result;
use arc_files::Fingerprint;
use arc_puzzles::Puzzle;

use crate::environment::Environment;
use crate::episode::Episode;
use crate::halt::{Halted, Hopeless};
use crate::policy::Policy;

const TRIES: usize = 3;
/// After this many failed episodes in a row the fault is no accident, and the job stops.
const MOST_FAILURES_IN_A_ROW: usize = 16;

/// An episode to be played.
#[derive(Clone, Copy)]
pub struct Game<'a> {
    /// For the record. The player is not told it.
    pub task_id: &'a str,
    /// What is played.
    pub puzzle: &'a Puzzle,
    /// Decides what is sampled, and seeds the sandbox.
    pub seed: u64,
}

impl<'a> Game<'a> {
    /// A game whose seed depends on the task's id and on `numbers`, and not on its neighbours.
    pub fn new(task_id: &'a str, puzzle: &'a Puzzle, numbers: &[u64]) -> Self {
        let mut seed = Fingerprint::default();
        for number in numbers {
            seed.add(number.to_le_bytes());
        }
        Self { task_id, puzzle, seed: seed.add(task_id).number() }
    }
}

impl Environment<'_> {
    /// Plays the games, and hands each one's index and episode to `take` as it finishes. A game
    /// that fails through a fault of ours is played again; `take` gets an `Err` if it never works.
    pub fn play_all(
        &self,
        policy: &dyn Policy,
        games: &[Game],
        mut take: impl FnMut(usize, Result<Episode>) -> Result<()>,
    ) -> Result<()> {
        let next = AtomicUsize::new(0);
        std::thread::scope(|scope| {
            let (finished, episodes) = channel();
            for _ in 0..policy.concurrency().min(games.len()) {
                let (finished, next) = (finished.clone(), &next);
                scope.spawn(move || {
                    loop {
                        let index = next.fetch_add(1, Ordering::Relaxed);
                        let Some(game) = games.get(index) else { break };
                        let mut episode = self.play(policy, game);
                        for _ in 1..TRIES {
                            if episode.as_ref().is_err_and(|error| !is_final(error)) {
                                episode = self.play(policy, game);
                            }
                        }
                        if finished.send((index, episode)).is_err() {
                            break;
                        }
                    }
                });
            }
            drop(finished);
            let mut failures = 0;
            for (index, episode) in episodes {
                failures = if episode.is_ok() { 0 } else { failures + 1 };
                match episode {
                    Err(error) if is_final(&error) => return Err(error),
                    Err(error) if failures == MOST_FAILURES_IN_A_ROW.min(games.len()) => {
                        return Err(error.context("episodes keep failing"));
                    }
                    episode => take(index, episode)?,
                }
            }
            Ok(())
        })
    }
}

fn is_final(error: &anyhow::Error) -> bool {
    error.is::<Halted>() || error.is::<Hopeless>()
}
