use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

/// `[submit]`
#[derive(Clone, Copy, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SubmitSettings {
    /// How `submit` divides its episodes among the tasks.
    #[default(Strategy::Adaptive)]
    pub strategy: Strategy,
    /// A task stops once so many programs fit its examples and give the same grids.
    #[default = 2]
    pub agreement: usize,
    /// The most episodes of a task that stays undecided. By default 1,024 in `submit`, and
    /// `eval.samples` in `eval`.
    pub max_episodes: Option<usize>,
    /// Every second episode plays a turned, recoloured and reordered copy of its task. At
    /// temperature 0 all but the first do.
    #[default = true]
    pub augment: bool,
    /// The search teacher tries each task too. Its program has a vote if it fits the examples.
    #[default = true]
    pub search: bool,
    /// Test-time training, for the strategy `ttt`. Its loss and masks are those of `[rl]`.
    pub ttt: TttSettings,
}

/// `[submit.ttt]`
#[derive(Clone, Copy, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TttSettings {
    /// A task is trained on if so many episodes leave it undecided.
    #[default = 4]
    pub after: usize,
    /// Rounds of sampling and training.
    #[default = 3]
    pub steps: u64,
    /// Groups in a step. Each plays an augmented copy of the task, with another example as its test.
    #[default = 2]
    pub groups: usize,
    /// Episodes in a group.
    #[default = 8]
    pub group_size: usize,
    /// By default `rl.learning_rate`. There is no warm-up.
    pub learning_rate: Option<f64>,
    /// The most episodes that the trained copy of the adapter then plays.
    #[default = 4]
    pub episodes: usize,
}

/// How episodes are divided among puzzles. The two attempts always come from the vote.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Strategy {
    /// `eval.samples` episodes of each task, as it is.
    Fixed,
    /// Episodes go to the tasks on which no programs agree yet.
    Adaptive,
    /// The same, with test-time training on the tasks that stay undecided.
    Ttt,
}

impl Strategy {
    pub const ALL: [Self; 3] = [Self::Fixed, Self::Adaptive, Self::Ttt];

    pub fn name(self) -> &'static str {
        match self {
            Self::Fixed => "fixed",
            Self::Adaptive => "adaptive",
            Self::Ttt => "ttt",
        }
    }
}
