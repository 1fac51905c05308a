use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

/// The `[games]` section of a config.
#[derive(Clone, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct GameSettings {
    /// The games' interpreter, which needs Python 3.12 and `arcengine`. By default the one that
    /// `scripts/setup-games` made, or else the one that runs arc-train.
    pub python: Option<PathBuf>,
    /// The most actions in one game, resets included.
    #[default = 4000]
    pub max_actions: usize,
    /// What an episode earns.
    pub reward: GameReward,
    /// The longest that a game may compute to start, or for one action. It has then crashed.
    #[default = 20.0]
    pub timeout_seconds: f64,
    /// Whether the explorer ranks its actions with a network that it trains as it plays.
    #[default = true]
    pub predictor: bool,
}

/// A game's reward, from 0 to 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum GameReward {
    /// The official score, which falls with the square of the actions taken.
    #[default]
    Score,
    /// The share of the levels that are completed.
    Levels,
}

impl GameReward {
    /// Its name among an episode's reward parts.
    pub fn name(self) -> &'static str {
        if self == Self::Score { "score" } else { "levels" }
    }
}
