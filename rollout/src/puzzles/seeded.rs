use arc_puzzles::Puzzle;

use crate::env::episode_seed;

/// An episode of a puzzle, without its answers.
#[derive(Clone, Copy)]
pub struct SeededPuzzle<'a> {
    /// For the record. The model is not told it.
    pub task_id: &'a str,
    pub puzzle: &'a Puzzle,
    /// Decides what is sampled, and seeds the sandbox.
    pub seed: u64,
}

impl<'a> SeededPuzzle<'a> {
    pub fn new(task_id: &'a str, puzzle: &'a Puzzle, numbers: &[u64]) -> Self {
        Self { task_id, puzzle, seed: episode_seed(task_id, numbers) }
    }
}
