//! The `[servers]` section of a config. The doc comments here become the config reference.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

use crate::servers::api::ServerApi;

/// The `[servers]` section of a config: the servers that sample for RL in place of the built-in
/// sampler. Evaluation uses them too if `eval.sampler` is `"servers"`.
#[derive(Clone, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ServerSettings {
    /// The kind of server.
    #[default(ServerApi::None)]
    pub api: ServerApi,
    /// The URLs of servers that are already running. If there are none, a command starts its own
    /// servers.
    pub urls: Vec<String>,
    /// The environment variable that holds the servers' API key. If the variable is unset, the
    /// servers that a command starts get a random key, which is stored in `servers/key` in the run
    /// folder.
    #[default = "VLLM_API_KEY"]
    pub key_variable: String,
    /// The command that starts a server. The model's folder and the flags are appended to it. The
    /// default is `vllm serve`, or `sglang serve --model-path`.
    pub command: Vec<String>,
    /// More flags for the server's command. A `--config FILE` for SGLang belongs here, and not in
    /// `command`.
    pub flags: Vec<String>,
    /// How many GPUs of `devices.servers` each server takes.
    #[default = 1]
    pub gpus_each: usize,
    /// The most episodes that each server plays at once. Fewer are admitted if they would outgrow
    /// its KV cache. The default is 64, or 16 for a server that does not report its cache's size.
    pub episodes_each: Option<usize>,
    /// How many steps sampling may run ahead of training. 0 is strictly on-policy.
    #[default = 1]
    pub staleness: u64,
    /// Send a seed with each request. vLLM's CPU build fails on many seeded requests.
    #[default = true]
    pub seeds: bool,
    /// How long to wait for the servers while they are starting, or while all of them are down.
    #[default = 900.0]
    pub patience_seconds: f64,
    /// How long a server may take to sample one turn.
    #[default = 3600.0]
    pub timeout_seconds: f64,
    /// The ways in which the servers' base model may differ from the trainer's.
    pub allow_different: Vec<BaseDifference>,
}

impl ServerSettings {
    /// Whether a command starts servers of its own.
    pub fn are_launched(&self) -> bool {
        self.api != ServerApi::None && self.urls.is_empty()
    }

    /// `episodes_each`, or its default for a server that does or does not report its cache's size.
    pub fn slots(&self, knows_cache_size: bool) -> usize {
        self.episodes_each.unwrap_or(if knows_cache_size { 64 } else { 16 })
    }
}

/// A way in which two copies of a model can differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum BaseDifference {
    /// One copy of the model is quantised.
    Quantization,
    /// One copy of the model has its context extended with YaRN.
    Yarn,
    /// The server reports another model's name.
    Name,
    /// An adapter changes none of the server's log-probabilities.
    Adapter,
}
