use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::api::ServerApi;

/// The `[servers]` section of a config: what samples for RL in place of the built-in sampler.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ServerSettings {
    /// What kind they are.
    pub api: ServerApi,
    /// Servers that are running. Without any, `rl` starts its own.
    pub urls: Vec<String>,
    /// The environment variable that holds their key, if they ask for one.
    pub key_variable: String,
    /// Starts one. The model's folder and the flags follow it. By default `vllm serve`, or
    /// `sglang serve --model-path`.
    pub command: Vec<String>,
    /// More flags for it.
    pub flags: Vec<String>,
    /// How many of `devices.servers` each one takes.
    pub gpus_each: usize,
    /// How many episodes each one plays at once.
    pub episodes_each: usize,
    /// How many steps sampling may run ahead of training. 0 is strictly on-policy.
    pub staleness: u64,
    /// Send a seed with each request. vLLM's CPU build fails on many.
    pub seeds: bool,
    /// How long to wait for servers that are starting, or are all down.
    pub patience_seconds: f64,
    /// How long one turn may take.
    pub timeout_seconds: f64,
    /// The ways in which their base may differ from the trainer's.
    pub allow_different: Vec<BaseDifference>,
}

/// A way in which two copies of a model can differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum BaseDifference {
    /// One is quantised.
    Quantization,
    /// One has its positions stretched.
    Yarn,
}

impl Default for ServerSettings {
    fn default() -> Self {
        Self {
            api: ServerApi::None,
            urls: Vec::new(),
            key_variable: "VLLM_API_KEY".to_owned(),
            command: Vec::new(),
            flags: Vec::new(),
            gpus_each: 1,
            episodes_each: 16,
            staleness: 1,
            seeds: true,
            patience_seconds: 900.0,
            timeout_seconds: 3600.0,
            allow_different: Vec::new(),
        }
    }
}
