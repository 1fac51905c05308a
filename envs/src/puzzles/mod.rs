//! ARC puzzles as an environment: the prompt, the Python tool, and the grading of an answer.

mod assignment;
mod env;
pub mod generators;
mod grid_format;
mod prompt;
mod runner;
mod search;
mod task;
mod tools;
mod wording;

pub use crate::harness::{Answer, Harness, Prompt, PythonTool, harness_difference};
pub use assignment::Review;
pub use env::{PuzzleEnvBuilder, attempt_of};
pub use grid_format::GridFormat;
pub use runner::PuzzleRunner;
pub(crate) use task::Puzzles;
pub use tools::submitted;
pub use wording::is_rejection;
