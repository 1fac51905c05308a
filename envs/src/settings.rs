//! The settings of one environment.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

use crate::kinds::EnvKind;

/// The `[env]` section of a config, or one of `[envs]`.
#[derive(Clone, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct EnvSettings {
    /// The kind of task.
    pub kind: EnvKind,
    /// For `python`: a class like TRL's `environment_factory`, as `file.py:Name` or `module:Name`.
    pub class: Option<String>,
    /// For `openenv`: the server's address, such as `http://localhost:8000`.
    pub url: Option<String>,
    /// For `openenv`: add up the rewards of an episode's steps. By default only the last reward counts.
    pub sum_rewards: bool,
    /// Reward functions like TRL's `reward_funcs`, each as `file.py:name` or `module:name`.
    pub rewards: Vec<String>,
    /// The weight of each function in `rewards`. By default every weight is 1.
    pub reward_weights: Vec<f64>,
    /// The weight of the environment's own reward, which is the class's `get_reward`, the server's
    /// reward, or a puzzle's exact match. With 0, only the functions in `rewards` count.
    #[default = 1.0]
    pub own_reward_weight: f64,
    /// A row counts as solved if its reward is at least this. That decides pass@k, and which episodes
    /// `distill` keeps. A game also counts as solved when it is won.
    #[default = 1.0]
    pub pass_reward: f64,
    /// Replaces `harness.system` for this environment.
    pub system: Option<String>,
    /// Replaces `harness.template` for this environment.
    pub template: Option<String>,
    /// The timeout of one call of your code. A call that scores a group gets this time for each
    /// episode. After three timeouts the episode counts as failed, and has no reward.
    #[default = 60.0]
    pub timeout_seconds: f64,
    /// How long `reset` and rewards are retried after an exception that may be temporary, such as a
    /// connection error from a judge that is down.
    #[default = 900.0]
    pub patience_seconds: f64,
    /// The most episodes that run at once, each in a process of its own. By default the sampler
    /// sets the limit.
    pub concurrency: Option<usize>,
}

impl EnvSettings {
    /// A message and a hint for the first key that conflicts with the others, if any does. `section`
    /// is the name of these settings in the config.
    pub fn conflict(&self, section: &str) -> Option<(String, &'static str)> {
        let conflict = |key: &str, problem: &str, hint: &'static str| {
            Some((format!("`{section}.{key}` {problem}"), hint))
        };

        if self.class.is_some() && self.kind != EnvKind::PYTHON {
            return conflict("class", "needs another `kind`", r#"set `kind` to "python""#);
        }
        if self.url.is_some() && self.kind != EnvKind::OPENENV {
            return conflict("url", "needs another `kind`", r#"set `kind` to "openenv""#);
        }
        if self.url.is_none() && self.kind == EnvKind::OPENENV {
            return conflict("url", "is missing", "give the server's address");
        }

        let can_give_reward = self.kind != EnvKind::PYTHON || self.class.is_some();
        let has_own_reward = can_give_reward && self.own_reward_weight != 0.0;
        if !has_own_reward && self.rewards.is_empty() {
            let hint = "name a function there, or a `class` with `get_reward`";
            return conflict("rewards", "is empty, and nothing else gives a reward", hint);
        }
        if !self.reward_weights.is_empty() && self.reward_weights.len() != self.rewards.len() {
            let hint = "give a weight for each function";
            return conflict("reward_weights", "is not as long as `rewards`", hint);
        }
        if self.pass_reward != 1.0 && self.kind == EnvKind::PUZZLES {
            let hint = "leave it out: a puzzle is solved by an exact match";
            return conflict("pass_reward", "does not apply to puzzles", hint);
        }
        None
    }
}
