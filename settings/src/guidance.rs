//! The sections `[rl.distill]` and `[rl.hints]`, which give RL something to learn from where all
//! rewards are 0.

use std::path::PathBuf;

use arc_model::Quantization;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

use crate::sections::Backend;

/// The `[rl.distill]` section.
#[derive(Clone, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct OnPolicySettings {
    /// The teacher: a model's id on the Hugging Face hub, a model's folder, or the folder of an
    /// adapter on the student's own base model. Beside `url`, it is the model's name on the server,
    /// and may be left out. Setting `model` or `url` turns on-policy distillation on.
    pub model: Option<String>,
    /// The URL of a vLLM server that runs the teacher.
    pub url: Option<String>,
    /// The weight of the teacher's advantage, which is its log-probability of a token minus the
    /// student's.
    #[default = 1.0]
    pub weight: f64,
    /// The weight of the reward's advantage, which is added to the teacher's. With 0, rewards are
    /// only logged.
    pub reward_weight: f64,
    /// For a model from the hub: its branch, tag or commit.
    pub revision: Option<String>,
    /// For a local model: the back end that runs it.
    pub backend: Backend,
    /// For a local model: how its weights are stored on each training GPU.
    pub quantization: Quantization,
    /// For a server: the environment variable that holds its API key.
    pub key_variable: Option<String>,
    /// For a server: how many sequences it is sent at once.
    #[default = 16]
    pub concurrency: usize,
    /// For a server: how long it may take to score one sequence.
    #[default = 600.0]
    pub timeout_seconds: f64,
    /// For a server: how often a request is retried after a transient failure. The waits grow from
    /// a second to a minute.
    #[default = 12]
    pub retries: usize,
}

impl OnPolicySettings {
    /// Whether the config names a teacher.
    pub fn is_on(&self) -> bool {
        self.model.is_some() || self.url.is_some()
    }
}

/// The `[rl.hints]` section.
#[derive(Clone, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct HintSettings {
    /// Files or folders with solutions of RL's tasks, in any format that `sft.data` takes. Setting
    /// this turns hints on.
    pub traces: Vec<PathBuf>,
    /// The length of the first hint, as a share of the solution before its answer. While other tasks
    /// have hints, a task's first hint has the mean of their shares instead.
    #[default = 0.5]
    pub first_share: f64,
    /// The most by which one group changes its task's share.
    #[default = 0.25]
    pub max_change: f64,
}
