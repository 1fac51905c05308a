//! Scores checkpoints by the official metric. Every episode is kept, and none is played twice.

mod evaluator;
mod journal;
mod play;
mod report;
mod scores;
mod sets;
mod watch;

pub(crate) use self::evaluator::Evaluator;
pub use self::report::{Evaluation, Scores, SetScores};
