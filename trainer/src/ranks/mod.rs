//! One model on several processes. Rank 0 leads: it alone has the data, the optimiser and the run
//! folder. The others hold the frozen model and carry out its commands, each of which brings the
//! adapter along. So replicas cannot drift apart, and a run resumes on any number of ranks.
//!
//! A process that is alone runs the same code, with no followers. This crate knows
//! nothing of ARC or chat, nor of how bytes travel: that is the [`Collective`]'s.

mod collective;
mod commands;
mod follow;
mod samplers;
mod worker_group;

pub use collective::{Collective, RankFailure};
pub use commands::Followers;
pub use follow::follow_leader;
pub use samplers::{EngineGroup, Samplers};
pub use worker_group::WorkerGroup;
