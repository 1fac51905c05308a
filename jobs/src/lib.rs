//! The work behind each command: distillation, SFT, RL, evaluation, `submit`, `play`, `plan` and the rest.
//!
//! Each is a function of a [`Job`], which is a checked config on a host. The function builds the parts
//! that it needs, such as datasets, environments and a sampler, and hands its loop only those. This
//! crate knows nothing of arguments, terminals or Python.

pub mod curation;
mod datasets;
mod distill;
mod division;
mod environments;
mod eval;
mod eval_sampler;
mod export;
mod first_adapter;
mod hardware;
mod host;
mod inference;
mod iterate;
mod job;
mod journal;
mod loading;
mod plan;
mod play;
mod rl;
mod sft;
mod signals;
mod solve;
mod strategy;
mod submit;
mod synthesize;
mod teacher_model;
mod teachers;

pub use distill::{DistillPilot, Yield, distill, distill_pilot};
pub use division::{WorkKind, divide_node};
pub use eval::{
    EqualTokens, Evaluation, Scores, SetScores, Spending, StrategyDifference, StrategyScores, eval,
    play_games, watch,
};
pub use export::{ExportKind, export};
pub use hardware::{Card, Peak};
pub use host::{Device, Host, Machine, Plugins};
pub use inference::serve;
pub use iterate::rounds;
pub use job::Job;
pub use loading::follow;
pub use plan::{
    DEFAULT_SPREAD, Placement, RunPlan, SandboxPlan, SimulatedRl, StageHours, TimeOptions,
    TimePlan, plan, quickest_trainers,
};
pub use play::{Baseline, Scorecard};
pub use rl::{Pilot, rl, rl_pilot};
pub use sft::{SftStep, fine_tune, sft};
pub use solve::{Audience, Happening, solve};
pub use submit::{Deadline, SubmissionFile, Submitted, submit};
pub use synthesize::synthesize;
