//! The episode loop that `distill`, `rl` and `eval` share: one prompt, one tool, one budget and
//! one grader, so that a student is trained on exactly what it later meets.
//!
//! A [`Policy`] writes the turns. This crate is never given the answers, and knows nothing of
//! weights or training.

mod batch;
mod budget;
mod environment;
mod episode;
mod halt;
mod harness;
mod policy;
mod tool;

pub use batch::Game;
pub use budget::Budget;
pub use environment::Environment;
pub use episode::{Ending, Episode};
pub use halt::{Halt, Halted, Hopeless};
pub use harness::{Harness, Prompt};
pub use policy::{Player, Policy, Reply, Transcript};
