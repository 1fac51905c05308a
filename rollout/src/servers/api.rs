//! The completion requests and responses of vLLM and SGLang, whose formats differ.

use anyhow::{Context, Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use smart_default::SmartDefault;

/// A kind of sampling server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ServerApi {
    /// No server: the built-in sampler runs on the trainer's devices.
    None,
    /// vLLM.
    Vllm,
    /// SGLang.
    Sglang,
}

/// How a server draws tokens. The default is temperature 1 over the whole distribution.
#[derive(Clone, Copy, Debug, SmartDefault)]
pub struct SamplingParams {
    #[default = 1.0]
    pub temperature: f64,
    /// 0 keeps all tokens.
    pub top_k: usize,
    #[default = 1.0]
    pub top_p: f64,
    pub min_p: f64,
}

/// A request for one turn.
pub(super) struct CompletionRequest<'a> {
    /// The name of a loaded adapter, or `None` for the base model.
    pub(super) adapter: Option<&'a str>,
    pub(super) params: SamplingParams,
    pub(super) prompt_ids: &'a [u32],
    pub(super) max_tokens: usize,
    pub(super) stop_ids: &'a [u32],
    pub(super) seed: Option<u64>,
}

/// The tokens of one turn, as a server sampled them.
#[derive(Clone, Debug)]
pub struct Sampled {
    /// The last id is the stop token, unless the turn ran out of tokens.
    pub ids: Vec<u32>,
    /// The server's log-probability of each id.
    pub logprobs: Vec<f32>,
}

impl ServerApi {
    pub(super) fn completion_path(self) -> &'static str {
        if self == Self::Sglang { "/generate" } else { "/v1/completions" }
    }

    pub(super) fn completion_body(self, request: &CompletionRequest) -> Value {
        if self == Self::Sglang { request.sglang_body() } else { request.vllm_body() }
    }

    /// Fails unless the response holds a finished turn with a log-probability for each token.
    pub(super) fn parse_completion(self, response: &Value) -> Result<Sampled> {
        ensure!(
            response.is_object(),
            "the response is not valid JSON; are the server's log-probabilities NaN?"
        );
        let completion = if self == Self::Sglang {
            RawCompletion::from_sglang(response)
        } else {
            RawCompletion::from_vllm(response)
        };
        completion.validate()
    }

    /// The part of the path before `/load_lora_adapter` and `/unload_lora_adapter`.
    pub(super) fn adapter_prefix(self) -> &'static str {
        if self == Self::Sglang { "" } else { "/v1" }
    }
}

impl CompletionRequest<'_> {
    /// The sampling settings that both APIs spell alike.
    ///
    /// Even neutral values are sent. A server would take a missing value from the model's
    /// generation config, and its log-probabilities would not show the change.
    fn shared_settings(&self) -> Value {
        json!({
            "temperature": self.params.temperature,
            "top_p": self.params.top_p,
            "min_p": self.params.min_p,
            "repetition_penalty": 1.0,
            "frequency_penalty": 0.0,
            "presence_penalty": 0.0,
            "stop_token_ids": self.stop_ids,
        })
    }

    /// Both APIs take the seed as a signed 64-bit number.
    fn signed_seed(&self) -> Option<u64> {
        self.seed.map(|seed| seed >> 1)
    }

    fn sglang_body(&self) -> Value {
        let top_k = self.params.top_k;
        let mut settings = self.shared_settings();
        settings["top_k"] = if top_k == 0 { json!(-1) } else { json!(top_k) };
        settings["max_new_tokens"] = json!(self.max_tokens);
        settings["sampling_seed"] = json!(self.signed_seed());

        json!({
            "input_ids": self.prompt_ids,
            "lora_path": self.adapter,
            "sampling_params": settings,
            "return_logprob": true,
        })
    }

    fn vllm_body(&self) -> Value {
        let mut body = self.shared_settings();
        // vLLM samples its base model if the name is null.
        body["model"] = json!(self.adapter);
        body["prompt"] = json!(self.prompt_ids);
        body["max_tokens"] = json!(self.max_tokens);
        body["top_k"] = json!(self.params.top_k);
        body["seed"] = json!(self.signed_seed());
        // Only our stop tokens end a turn. In SGLang, this option would disable our stop tokens
        // too.
        body["ignore_eos"] = json!(true);
        body["logprobs"] = json!(0);
        body["return_token_ids"] = json!(true);
        body
    }
}

/// The fields of a response that describe the turn. A missing field is null.
struct RawCompletion<'a> {
    finish_reason: &'a Value,
    ids: Value,
    logprobs: Value,
}

impl<'a> RawCompletion<'a> {
    fn from_sglang(response: &'a Value) -> Self {
        let info = &response["meta_info"];
        // Each row is [log-probability, id, text].
        let column = |index: usize| match info["output_token_logprobs"].as_array() {
            Some(rows) => rows.iter().map(|row| row[index].clone()).collect(),
            None => Value::Null,
        };
        Self { finish_reason: &info["finish_reason"]["type"], ids: column(1), logprobs: column(0) }
    }

    fn from_vllm(response: &'a Value) -> Self {
        let choice = &response["choices"][0];
        Self {
            finish_reason: &choice["finish_reason"],
            ids: choice["token_ids"].clone(),
            logprobs: choice["logprobs"]["token_logprobs"].clone(),
        }
    }

    fn validate(self) -> Result<Sampled> {
        let ids: Vec<u32> = serde_json::from_value(self.ids)
            .ok()
            .context("the server sent no token ids; is its version too old?")?;
        let logprobs: Vec<f32> = serde_json::from_value(self.logprobs)
            .ok()
            .context("the server sent no log-probabilities")?;

        // A turn that the server aborted must not pass for a turn that ran out of tokens.
        let reason = self.finish_reason;
        ensure!(*reason == "stop" || *reason == "length", "the server ended a turn with {reason}");
        ensure!(
            !ids.is_empty() && ids.len() == logprobs.len(),
            "the server sent a turn of {} tokens and {} log-probabilities",
            ids.len(),
            logprobs.len()
        );
        Ok(Sampled { ids, logprobs })
    }
}
