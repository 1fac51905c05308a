//! The episode loop that `distill`, `rl` and `eval` share: one prompt, one tool, one budget and
//! one grader, so that a student is trained on exactly what it later meets.
//!
//! A [`Policy`] writes the turns. This crate is never given the answers, and knows nothing of
//! weights or training.

mod batch;
mod budget;
mod cancellation;
mod compat;
mod environment;
mod episode;
mod escalation;
mod grid_format;
mod harness;
mod policy;
mod tool;
mod wording;

pub use batch::{Game, in_parallel};
pub use budget::Budget;
pub use cancellation::{CancellationToken, Cancelled, FatalError};
pub use compat::*;
pub use environment::{Environment, Review};
pub use episode::{Ending, Episode};
pub use escalation::Escalation;
pub use grid_format::GridFormat;
pub use harness::{Answer, Harness, Prompt, PythonTool};
pub use policy::{Agent, Policy, Reply, Segment};
pub use tool::submitted;
