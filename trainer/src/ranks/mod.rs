//! Data-parallel training and sampling with one model on several processes, called ranks.
//!
//! Rank 0 is the *leader*: it alone has the data, the optimiser and the run folder. The other ranks
//! are *followers*, which hold the frozen model and carry out the leader's commands. The leader
//! sends the adapter along with each piece of work, so replicas cannot drift apart, and a run can
//! resume on any number of ranks.
//!
//! A process that runs alone uses the same code, with no followers. This module does not know how
//! bytes travel between ranks, which is the job of a [`Collective`].

mod collective;
mod commands;
mod follow;
mod followers;
mod samplers;
mod worker_group;

pub use collective::{Collective, RankFailure};
pub use follow::{RankModels, follow_leader};
pub use followers::Followers;
pub use samplers::{EngineGroup, Samplers};
pub use worker_group::WorkerGroup;
