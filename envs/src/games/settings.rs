//! The settings for playing games.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

/// The `[games]` section of a config.
#[derive(Clone, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct GameSettings {
    /// The interpreter that runs games. It must be Python 3.12 or later, with `arcengine`
    /// installed. The default is the interpreter that `scripts/setup-games` installed, or else
    /// arc-train's own.
    pub python: Option<PathBuf>,
    /// The maximum number of actions in one game, including resets.
    #[default = 4000]
    pub max_actions: usize,
    /// How an episode's reward is computed.
    pub reward: GameReward,
    /// The timeout for starting a game, and for each action. A game that exceeds it counts as
    /// crashed.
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
    /// The key of this reward in an episode's `reward_parts`.
    pub fn name(self) -> &'static str {
        if self == Self::Score { "score" } else { "levels" }
    }
}
