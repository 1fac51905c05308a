//! Multi-turn GRPO: sample groups of episodes, and move towards the better ones of each group.

mod curriculum;
mod early_stop;
mod entropy_floor;
mod episode_pool;
mod figures;
mod group_queue;
mod group_sampler;
mod groups;
mod learner;
mod metrics;
mod mixture;
mod pilot;
mod probe;
mod rollouts;
mod setup;
mod test_time;
mod train;
#[cfg(test)]
mod trl_tests;
mod updates;

pub use self::pilot::Pilot;
pub(crate) use self::test_time::{TestTimeTraining, Tuning, tuning_facts};
pub(crate) use self::{pilot::pilot, setup::RlSetup, train::rl};
