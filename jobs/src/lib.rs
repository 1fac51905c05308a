//! The loops that a config describes: `distill`, `sft`, `rl`, `eval`, `play`, `solve` and `export`.
//! [`Job`] hands each the parts that it uses. This crate knows nothing of arguments, terminals or Python.

mod compat;
mod distill;
mod eval;
mod export;
mod first_adapter;
mod iterate;
mod job;
mod play;
mod rl;
mod sft;
mod solve;
mod student;
mod synthesize;

pub use compat::*;
pub use distill::DistillPilot;
pub use eval::{EqualTokens, Evaluation, Scores, SetScores};
pub use job::Job;
pub use play::{Baseline, Scorecard};
pub use rl::Pilot;
pub use sft::{SftStep, fine_tune};
pub use solve::Happening;
