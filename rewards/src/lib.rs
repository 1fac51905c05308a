//! From an answer to a number: the program in it, its reward, advantages, the official score, and
//! how sure a score is.
//!
//! Programs run in the sandbox and grids are compared here, so the answers never meet the
//! model's code. This crate knows nothing of tokens or of how an answer came about.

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
