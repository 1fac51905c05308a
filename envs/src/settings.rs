//! The settings of one environment.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

use crate::kinds::EnvKind;

/// The `[env]` section of a config, or one of `[envs]`.
#[derive(Clone, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct EnvSettings {
    /// What the tasks are.
    pub kind: EnvKind,
    /// For `python`: `file.py:Name` or `module:Name`, in the shape of TRL's `environment_factory`.
    pub class: Option<String>,
    /// For `openenv`: the server, such as `http://localhost:8000`.
    pub url: Option<String>,
    /// For `openenv`: add up the rewards of an episode's steps. By default the last one counts.
    pub sum_rewards: bool,
    /// Functions with the signature of TRL's `reward_funcs`, each named as `class` is.
    pub rewards: Vec<String>,
    /// One for each of those. By default all are 1.
    pub reward_weights: Vec<f64>,
    /// The weight of the environment's own reward: `get_reward`, a server's, or a puzzle's exact
    /// match. With 0, `rewards` take its place.
    #[default = 1.0]
    pub own_reward_weight: f64,
    /// A row is solved from this reward on. That decides pass@k, and what `distill` keeps. A game is
    /// also solved when it is won.
    #[default = 1.0]
    pub pass_reward: f64,
    /// In place of `harness.system`, for this environment.
    pub system: Option<String>,
    /// In place of `harness.template`.
    pub template: Option<String>,
    /// The longest that one call of your code may take, for each episode that it is about. After three
    /// tries the episode is a failure, and no reward.
    #[default = 60.0]
    pub timeout_seconds: f64,
    /// How long `reset` and rewards are tried again after an exception that may pass, such as that
    /// of a judge which is down.
    #[default = 900.0]
    pub patience_seconds: f64,
    /// The most episodes at once, each of which has a process. By default as many as are sampled.
    pub concurrency: Option<usize>,
}

impl EnvSettings {
    /// What is wrong with its keys taken together, and a hint. `section` is its name in the config.
    pub fn conflict(&self, section: &str) -> Option<(String, &'static str)> {
        let Self { kind, class, url, rewards, reward_weights, own_reward_weight, .. } = self;
        let has_own_reward =
            *own_reward_weight != 0.0 && (*kind != EnvKind::PYTHON || class.is_some());
        let rules = [
            (
                class.is_some() && *kind != EnvKind::PYTHON,
                "class",
                "needs another `kind`",
                r#"set `kind` to "python""#,
            ),
            (
                url.is_some() && *kind != EnvKind::OPENENV,
                "url",
                "needs another `kind`",
                r#"set `kind` to "openenv""#,
            ),
            (
                url.is_none() && *kind == EnvKind::OPENENV,
                "url",
                "is missing",
                "give the server's address",
            ),
            (
                !has_own_reward && rewards.is_empty(),
                "rewards",
                "is empty, and nothing else gives a reward",
                "name a function there, or a `class` with `get_reward`",
            ),
            (
                ![0, rewards.len()].contains(&reward_weights.len()),
                "reward_weights",
                "is not as long as `rewards`",
                "give a weight for each function",
            ),
            (
                self.pass_reward != 1.0 && *kind == EnvKind::PUZZLES,
                "pass_reward",
                "is for rows",
                "leave it out: a puzzle is solved by an exact match",
            ),
        ];
        let (_, key, fault, hint) = rules.into_iter().find(|(applies, ..)| *applies)?;
        Some((format!("`{section}.{key}` {fault}"), hint))
    }
}
