//! One model on several processes. Rank 0 leads: it alone has the data, the optimiser and the run
//! folder. The others hold the frozen model and carry out its orders, each of which brings the
//! adapter along. So replicas cannot drift apart, and a run resumes on any number of ranks.
//!
//! A process that is alone runs the same code, with no one to give orders to. This crate knows
//! nothing of ARC or chat, nor of how bytes travel: that is the [`Collective`]'s.

mod collective;
mod follow;
mod orders;
mod samplers;
mod team;

pub use collective::Collective;
pub use follow::follow;
pub use orders::Followers;
pub use samplers::Samplers;
pub use team::Team;
