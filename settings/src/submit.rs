//! The `[submit]` section: how puzzles are solved for a submission.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

/// The `[submit]` section.
#[derive(Clone, Copy, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SubmitSettings {
    /// How `submit` divides its episodes among the tasks.
    #[default(Strategy::Adaptive)]
    pub strategy: Strategy,
    /// A task is decided, and gets no more episodes, once this many programs fit its examples and
    /// give the same output grids.
    #[default = 2]
    pub agreement: usize,
    /// The maximum number of episodes for a task that stays undecided. The default is 1,024 in
    /// `submit`, and `eval.samples` in `eval`.
    pub max_episodes: Option<usize>,
    /// Test-time augmentation: every second episode plays a rotated, recoloured and reordered copy
    /// of its task. At temperature 0, every episode except the first does so.
    #[default = true]
    pub augment: bool,
    /// Also run the built-in program search on each task. The program that it finds gets a vote if
    /// it fits the examples.
    #[default = true]
    pub search: bool,
    /// Test-time training, used by the strategy `ttt`. The loss and the masks are set in `[rl]`.
    pub ttt: TttSettings,
}

/// The `[submit.ttt]` section.
#[derive(Clone, Copy, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TttSettings {
    /// Test-time training starts on a task that is still undecided after this many episodes.
    #[default = 4]
    pub after: usize,
    /// The number of RL steps for each task. Each step samples rollouts and then trains on them.
    #[default = 3]
    pub steps: u64,
    /// The number of groups in a step. Each group plays an augmented copy of the task, in which a
    /// different example serves as the test.
    #[default = 2]
    pub groups: usize,
    /// The number of episodes in a group.
    #[default = 8]
    pub group_size: usize,
    /// The learning rate, which has no warm-up. The default is `rl.learning_rate`.
    pub learning_rate: Option<f64>,
    /// The maximum number of episodes that are played with the task's trained copy of the adapter.
    #[default = 4]
    pub episodes: usize,
}

/// How episodes are divided among puzzles. Every strategy chooses the two attempts by voting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Strategy {
    /// Play `eval.samples` episodes of each task, without augmentation.
    Fixed,
    /// Give further episodes to the tasks on which no programs agree yet.
    Adaptive,
    /// Like `adaptive`, with test-time training on the tasks that stay undecided.
    Ttt,
}

impl Strategy {
    pub const ALL: [Self; 3] = [Self::Fixed, Self::Adaptive, Self::Ttt];

    /// The strategy's name in a config.
    pub fn name(self) -> &'static str {
        match self {
            Self::Fixed => "fixed",
            Self::Adaptive => "adaptive",
            Self::Ttt => "ttt",
        }
    }
}
