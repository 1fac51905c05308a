use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

use crate::servers::api::ServerApi;

/// The `[servers]` section of a config: what samples for RL in place of the built-in sampler,
/// and for evaluation if `eval.sampler` says so.
#[derive(Clone, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ServerSettings {
    /// What kind they are.
    #[default(ServerApi::None)]
    pub api: ServerApi,
    /// Servers that are running. Without any, a command starts its own.
    pub urls: Vec<String>,
    /// The environment variable that holds their key. Without it, the servers that we start get a key
    /// of the run's own, which is in its `servers/key`.
    #[default = "VLLM_API_KEY"]
    pub key_variable: String,
    /// Starts one. The model's folder and the flags follow it. By default `vllm serve`, or
    /// `sglang serve --model-path`.
    pub command: Vec<String>,
    /// More flags for it.
    pub flags: Vec<String>,
    /// How many of `devices.servers` each one takes.
    #[default = 1]
    pub gpus_each: usize,
    /// How many episodes each one plays at once.
    #[default = 16]
    pub episodes_each: usize,
    /// How many steps sampling may run ahead of training. 0 is strictly on-policy.
    #[default = 1]
    pub staleness: u64,
    /// Send a seed with each request. vLLM's CPU build fails on many.
    #[default = true]
    pub seeds: bool,
    /// How long to wait for servers that are starting, or are all down.
    #[default = 900.0]
    pub patience_seconds: f64,
    /// How long one turn may take.
    #[default = 3600.0]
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
    /// The server names another model.
    Name,
    /// An adapter changes none of the server's log-probabilities.
    Adapter,
}
