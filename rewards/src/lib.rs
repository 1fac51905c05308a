//! Turns a model's answer to an ARC puzzle into numbers. This crate extracts the program from the
//! answer, runs and grades it, and computes GRPO advantages, the official ARC score, pass@k and
//! confidence intervals.
//!
//! A program runs in the sandbox, but its grids are compared with the test outputs here, so the
//! test outputs never reach the model's code. This crate knows nothing of tokens or of sampling.

mod advantage;
mod answer;
mod attempt;
mod choice;
mod score;
mod statistics;
mod submission;

pub use advantage::{Scaling, advantages, differ};
pub use answer::extract_program;
pub use attempt::{Attempt, misfit, puzzle_variables};
pub use choice::{Choice, Guesses, agreement};
pub use score::{ATTEMPTS, pass_at, pass_at_of_counts, right_counts, task_score};
pub use statistics::Estimate;
pub use submission::{Scored, Submission};
