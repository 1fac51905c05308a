//! Multi-turn GRPO: sample groups of episodes, and move towards the better ones of each group.

mod curriculum;
mod early_stop;
mod group_sampler;
mod groups;
mod learner;
mod metrics;
mod mixture;
mod pilot;
mod probe;
mod rollouts;
mod setup;
mod train;

pub use self::pilot::Pilot;
pub(crate) use self::{pilot::pilot, setup::RlSetup, train::rl};
