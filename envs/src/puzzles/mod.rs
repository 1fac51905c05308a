//! ARC puzzles as an environment: the prompt, the Python tool, and the grading of an answer.

mod assignment;
mod env;
pub mod generators;
pub(crate) mod grid_format;
mod prompt;
mod runner;
mod search;
pub(crate) mod task;
mod tools;
mod wording;

pub use crate::harness::{Answer, Harness, Prompt, PythonTool};
pub use crate::harness_record::harness_difference;
pub use assignment::Review;
pub use env::{PuzzleEnvBuilder, attempt_of};
pub use grid_format::GridFormat;
pub use runner::PuzzleRunner;
pub use tools::submitted;
pub use wording::is_rejection;
