//! Multi-turn GRPO: sample groups of episodes, and move towards the better episodes of each group.
//!
//! An episode is one rollout, and a group is several episodes of the same task. A group is *mixed* if
//! its rewards differ. Only mixed groups give a gradient, unless a teacher scores the tokens
//! (`distillation.rs`). Hints make the groups of hard tasks mixed (`hints.rs`).
//!
//! Start reading at `train.rs`, which is the
//! loop. `rollouts.rs` gets the loop its groups, and `learner.rs` turns them into updates.

mod collapse;
mod curriculum;
mod distillation;
mod early_stop;
mod entropy_floor;
mod episode_queue;
mod figures;
pub(crate) mod group_queue;
mod group_sampler;
mod groups;
mod hints;
mod inputs;
mod learner;
mod metrics;
mod mixture;
mod models;
mod pilot;
mod probe;
mod rollouts;
mod test_time;
mod train;
#[cfg(test)]
mod trl_tests;
mod updates;

pub(crate) use self::inputs::load_shaper;
pub use self::pilot::{Pilot, rl_pilot};
pub(crate) use self::test_time::{TestTimeTraining, Tuning, tuning_facts};
pub use self::train::rl;
