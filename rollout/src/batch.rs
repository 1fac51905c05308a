//! Many episodes at once, a thread each, so that the loop itself can be plain blocking code.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::channel;

use anyhow::Result;
use arc_files::Fingerprint;
use arc_puzzles::Puzzle;

use crate::cancellation::{Cancelled, FatalError};
use crate::environment::Environment;
use crate::episode::Episode;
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
    /// Plays the games [`in_parallel`].
    pub fn play_all(
        &self,
        policy: &dyn Policy,
        games: &[Game],
        take: impl FnMut(usize, Result<Episode>) -> Result<()>,
    ) -> Result<()> {
        in_parallel(
            games.len(),
            policy.concurrency(),
            |index| self.play(policy, &games[index]),
            take,
        )
    }
}

/// Does `work` for each index below `count`, and hands `take` each result as it comes. Work that
/// fails is tried again, and `take` gets an `Err` if it never succeeds. After a failure that ends
/// the job nothing more is begun, but what finishes is still taken.
pub fn in_parallel<T: Send>(
    count: usize,
    threads: usize,
    work: impl Fn(usize) -> Result<T> + Sync,
    mut take: impl FnMut(usize, Result<T>) -> Result<()>,
) -> Result<()> {
    let next = AtomicUsize::new(0);
    let persist = |index| {
        let again =
            |result: Result<T>| result.or_else(|e| if is_final(&e) { Err(e) } else { work(index) });
        let result = (1..TRIES).fold(work(index), |result, _| again(result));
        if result.as_ref().is_err_and(is_final) {
            next.fetch_max(count, Ordering::Relaxed);
        }
        result
    };
    std::thread::scope(|scope| {
        let (finished, results) = channel();
        for _ in 0..threads.min(count) {
            let (finished, next, persist) = (finished.clone(), &next, &persist);
            scope.spawn(move || {
                let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
                let mut indices = indices.take_while(|index| *index < count);
                indices.all(|index| finished.send((index, persist(index))).is_ok())
            });
        }
        drop(finished);
        let (mut failures, mut fatal) = (0, None);
        for (index, result) in results {
            failures = if result.is_ok() { 0 } else { failures + 1 };
            match result {
                Err(_) if fatal.is_some() => {}
                Err(error) if is_final(&error) => fatal = Some(error),
                Err(error) if failures == MOST_FAILURES_IN_A_ROW.min(count) => {
                    next.fetch_max(count, Ordering::Relaxed);
                    fatal = Some(error.context("episodes keep failing"));
                }
                result => take(index, result)?,
            }
        }
        fatal.map_or(Ok(()), Err)
    })
}

fn is_final(error: &anyhow::Error) -> bool {
    error.is::<Cancelled>() || error.is::<FatalError>()
}
