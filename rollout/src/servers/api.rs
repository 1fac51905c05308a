//! How vLLM and SGLang differ in what they are asked and what they answer.

use anyhow::{Context, Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use smart_default::SmartDefault;

/// A kind of sampling server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ServerApi {
    /// No server: the trainer's devices sample.
    None,
    /// vLLM.
    Vllm,
    /// SGLang.
    Sglang,
}

/// How a server draws tokens. By default at temperature 1 from the whole distribution.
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

pub(crate) struct CompletionRequest<'a> {
    /// `None` for the base.
    pub(crate) adapter: Option<&'a str>,
    pub(crate) params: SamplingParams,
    pub(crate) ids: &'a [u32],
    pub(crate) max_tokens: usize,
    pub(crate) stop_ids: &'a [u32],
    pub(crate) seed: Option<u64>,
}

#[derive(Clone, Debug)]
pub struct Sampled {
    /// The stop token is the last, if it came.
    pub ids: Vec<u32>,
    pub logprobs: Vec<f32>,
}

impl ServerApi {
    /// The path and body of a request. Every setting is sent, as a server would take the missing
    /// ones from the model's generation config, and its log-probabilities would not show that.
    pub(crate) fn request(self, request: &CompletionRequest) -> (&'static str, Value) {
        let SamplingParams { temperature, top_k, top_p, min_p } = request.params;
        let mut settings = json!({
            "temperature": temperature,
            "top_p": top_p,
            "min_p": min_p,
            "repetition_penalty": 1.0,
            "frequency_penalty": 0.0,
            "presence_penalty": 0.0,
            "stop_token_ids": request.stop_ids,
        });
        // Both take a signed number.
        let seed = request.seed.map(|seed| seed >> 1);
        if self == Self::Sglang {
            settings["top_k"] = if top_k == 0 { json!(-1) } else { json!(top_k) };
            settings["max_new_tokens"] = request.max_tokens.into();
            settings["sampling_seed"] = seed.into();
            let body = json!({
                "input_ids": request.ids,
                "lora_path": request.adapter,
                "sampling_params": settings,
                "return_logprob": true,
            });
            return ("/generate", body);
        }
        let own = json!({
            // Without a name, vLLM takes its base.
            "model": request.adapter,
            "prompt": request.ids,
            "max_tokens": request.max_tokens,
            "top_k": top_k,
            "seed": seed,
            // Only our stop tokens end a turn. In SGLang this would turn those off too.
            "ignore_eos": true,
            "logprobs": 0,
            "return_token_ids": true,
        });
        for (key, value) in own.as_object().into_iter().flatten() {
            settings[key] = value.clone();
        }
        ("/v1/completions", settings)
    }

    pub(crate) fn read(self, answer: &Value) -> Result<Sampled> {
        ensure!(answer.is_object(), "its reply is not valid JSON; are its log-probabilities NaN?");
        let (ending, ids, logprobs) = if self == Self::Sglang {
            let info = &answer["meta_info"];
            let triples = info["output_token_logprobs"].as_array();
            let column =
                |at: usize| triples.map(|all| Value::from_iter(all.iter().map(|t| t[at].clone())));
            (&info["finish_reason"]["type"], column(1).into(), column(0).into())
        } else {
            let choice = &answer["choices"][0];
            let logprobs = choice["logprobs"]["token_logprobs"].clone();
            (&choice["finish_reason"], choice["token_ids"].clone(), logprobs)
        };
        let ids: Vec<u32> =
            serde_json::from_value(ids).ok().context("it sent no token ids; is it too old?")?;
        let logprobs: Vec<f32> =
            serde_json::from_value(logprobs).ok().context("it sent no log-probabilities")?;
        // A turn that the server broke off must not pass for one that ran out of tokens.
        ensure!(*ending == "stop" || *ending == "length", "it ended a turn with {ending}");
        ensure!(!ids.is_empty() && ids.len() == logprobs.len(), "it sent a broken turn");
        Ok(Sampled { ids, logprobs })
    }

    /// What comes before `/load_lora_adapter` and `/unload_lora_adapter`.
    pub(crate) fn adapter_prefix(self) -> &'static str {
        if self == Self::Sglang { "" } else { "/v1" }
    }
}
