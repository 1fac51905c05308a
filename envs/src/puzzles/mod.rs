//! ARC puzzles as an environment: the prompt, the Python tool, and the grading of an answer.

mod assignment;
mod env;
pub mod generators;
mod grid_format;
mod harness;
mod runner;
mod search;
mod tools;
mod wording;

pub use assignment::Review;
pub use env::{PuzzleTask, attempt_of};
pub use grid_format::GridFormat;
pub use harness::{Answer, Harness, Prompt, PythonTool, harness_difference};
pub use runner::PuzzleRunner;
pub use tools::submitted;
pub use wording::is_rejection;
