//! From an answer to a number: the program in it, its grade, the official score, and advantages.
//!
//! Programs run in the sandbox and grids are compared here, so the answers never meet the
//! model's code. This crate knows nothing of tokens or of how an answer came about.

mod advantage;
mod answer;
mod grade;
mod score;

pub use advantage::{Scaling, advantages};
pub use answer::extract_program;
pub use grade::{Grade, grade, grade_answer, puzzle_variables};
pub use score::{ATTEMPTS, task_score};
