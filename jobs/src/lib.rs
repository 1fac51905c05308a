//! The loops that a config describes: `distill`, `sft`, `rl`, `eval`, `play`, `solve`, `submit` and `export`.
//! [`Job`] hands each the parts that it uses. This crate knows nothing of arguments, terminals or Python.

pub mod curation;
mod distill;
mod eval;
mod eval_sampler;
mod export;
mod first_adapter;
mod iterate;
mod job;
mod journal;
mod play;
mod rl;
pub mod setup;
mod sft;
mod solve;
mod strategy;
mod student;
mod submit;
mod synthesize;

pub use distill::{DistillPilot, Yield};
pub use eval::{
    EqualTokens, Evaluation, Scores, SetScores, Spending, StrategyDifference, StrategyScores,
};
pub use export::ExportKind;
pub use job::Job;
pub use play::{Baseline, Scorecard};
pub use rl::Pilot;
pub use sft::{SftStep, fine_tune};
pub use solve::Happening;
pub use submit::{Deadline, SubmissionFile, Submitted};
