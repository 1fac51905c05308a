//! The requests to one sampling server: describe the base model, load and unload adapters, and
//! sample a turn. Retries and failover are left to the callers.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use arc_data::files::read_json;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::CancellationToken;
use crate::servers::api::{CompletionRequest, Sampled, ServerApi};
use crate::servers::http::Client;
use crate::servers::keys::admin_key;
use crate::servers::settings::ServerSettings;

const QUERY_TIMEOUT: Duration = Duration::from_secs(30);
const LOAD_TIMEOUT: Duration = Duration::from_secs(600);
const UNLOAD_TIMEOUT: Duration = Duration::from_secs(5);
/// The words that mark a quantised model in a name such as `Qwen3-14B-AWQ`.
const QUANTIZATION_WORDS: [&str; 9] =
    ["awq", "gptq", "fp8", "fp4", "int4", "int8", "4bit", "8bit", "gguf"];

/// What a server reports about its base model.
#[derive(Clone, Debug)]
pub struct Base {
    /// The server's URL.
    pub url: String,
    /// The longest context that the server accepts.
    pub max_tokens: Option<usize>,
    /// The name under which the model is served, and the model's folder.
    pub names: [String; 2],
    /// The quantisation method, if the server's settings or the model's config or name show one.
    pub quantization: Option<String>,
}

pub(super) struct Server {
    client: Client,
    /// The client for loading and unloading adapters, for which SGLang requires a second key.
    admin_client: Client,
    api: ServerApi,
    turn_timeout: Duration,
    /// After a restart, every episode finds the adapter missing. Only the first should load it.
    load_lock: Mutex<()>,
}

impl Server {
    pub(super) fn new(
        url: &str,
        settings: &ServerSettings,
        key: &str,
        cancellation: &CancellationToken,
    ) -> Result<Self> {
        let url = url.trim_end_matches('/').trim_end_matches("/v1");
        let client = Client::new(url, Some(key.to_owned()), cancellation)?;
        let admin_client = match admin_key() {
            Some(admin_key) if settings.api == ServerApi::Sglang => client.with_key(admin_key),
            _ => client.clone(),
        };

        Ok(Self {
            client,
            admin_client,
            api: settings.api,
            turn_timeout: Duration::from_secs_f64(settings.timeout_seconds),
            load_lock: Mutex::default(),
        })
    }

    pub(super) fn url(&self) -> &str {
        &self.client.url
    }

    /// Fails unless the server answers.
    pub(super) fn ping(&self) -> Result<()> {
        self.model_cards()?;
        Ok(())
    }

    pub(super) fn base(&self) -> Result<Base> {
        // An adapter's card names a parent, and the base model's card does not.
        let cards = self.model_cards()?;
        let card = cards.into_iter().find(|card| card["parent"].is_null()).unwrap_or_default();
        let name = card["id"].as_str().unwrap_or_default();
        let folder = card["root"].as_str().unwrap_or_default();

        Ok(Base {
            url: self.url().to_owned(),
            max_tokens: card["max_model_len"].as_u64().map(|tokens| tokens as usize),
            names: [name.to_owned(), folder.to_owned()],
            quantization: self.quantization(folder),
        })
    }

    /// The size of the server's KV cache in tokens, if the server reports it.
    pub(super) fn cache_tokens(&self) -> Option<usize> {
        let tokens = if self.api == ServerApi::Sglang {
            let info = self.client.call("/server_info", None, QUERY_TIMEOUT).ok()?;
            info["max_total_num_tokens"].as_u64()? as usize
        } else {
            let metrics = self.client.call("/metrics", None, QUERY_TIMEOUT).ok()?;
            vllm_cache_tokens(metrics.as_str()?)?
        };
        (tokens > 0).then_some(tokens)
    }

    /// Loads the adapter in `folder`, unless the server already has an adapter called `name`.
    /// Returns whether the adapter had to be loaded.
    pub(super) fn ensure_loaded(&self, name: &str, folder: &Path) -> Result<bool> {
        let _guard = self.load_lock.lock();
        if self.model_cards()?.iter().any(|card| card["id"] == name) {
            return Ok(false);
        }

        let mut body = json!({"lora_name": name, "lora_path": folder.to_string_lossy()});
        let config: Value = read_json(&folder.join("adapter_config.json")).unwrap_or_default();
        // peft stacks the matrices of a layer's experts, which vLLM cannot tell from the file.
        if self.api == ServerApi::Vllm && config["target_parameters"].is_array() {
            body["is_3d_lora_weight"] = true.into();
        }

        let path = format!("{}/load_lora_adapter", self.api.adapter_prefix());
        self.admin_client.call(&path, Some(&body), LOAD_TIMEOUT)?;
        Ok(true)
    }

    /// Ignores a failure, because a server evicts old adapters when it needs the room.
    pub(super) fn unload(&self, name: &str) {
        let path = format!("{}/unload_lora_adapter", self.api.adapter_prefix());
        let body = json!({"lora_name": name}).to_string();
        let _ = self.admin_client.call_uncancellable(&path, Some(body), UNLOAD_TIMEOUT);
    }

    pub(super) fn complete(&self, request: &CompletionRequest) -> Result<Sampled> {
        let body = self.api.completion_body(request);
        let response =
            self.client.call(self.api.completion_path(), Some(&body), self.turn_timeout)?;
        self.api.parse_completion(&response).with_context(|| self.url().to_owned())
    }

    /// The server's list of models: the base model and the loaded adapters.
    fn model_cards(&self) -> Result<Vec<Value>> {
        let response = self.client.call("/v1/models", None, QUERY_TIMEOUT)?;
        let cards = response["data"].as_array().cloned();
        cards.with_context(|| format!("{} lists no models", self.url()))
    }

    /// Looks for a quantisation method in SGLang's settings, then in the model's config if this
    /// machine can read it, and last in the model's name.
    fn quantization(&self, model_folder: &str) -> Option<String> {
        if self.api == ServerApi::Sglang {
            let info = self.client.call("/server_info", None, QUERY_TIMEOUT).unwrap_or_default();
            if let Some(method) = info["quantization"].as_str() {
                return Some(method.to_owned());
            }
        }

        let config_path = Path::new(model_folder).join("config.json");
        let config: Value = read_json(&config_path).unwrap_or_default();
        if let Some(method) = config["quantization_config"]["quant_method"].as_str() {
            return Some(method.to_owned());
        }

        let name = model_folder.rsplit('/').next().unwrap_or_default().to_lowercase();
        let name_words: Vec<&str> = name.split(['-', '_', '.']).collect();
        QUANTIZATION_WORDS.into_iter().find(|word| name_words.contains(word)).map(str::to_owned)
    }
}

/// Reads the size of vLLM's KV cache from the labels of one of its Prometheus metrics.
fn vllm_cache_tokens(metrics: &str) -> Option<usize> {
    let labels = metrics.lines().find_map(|line| line.strip_prefix("vllm:cache_config_info{"))?;
    let number = |name: &str| -> Option<usize> {
        let value =
            labels.split(',').find_map(|label| label.strip_prefix(&format!("{name}=\"")))?;
        value.split('"').next()?.parse().ok()
    };
    // Older versions report only the blocks, whose product is too high for a hybrid model.
    number("kv_cache_size_tokens")
        .or_else(|| number("num_gpu_blocks")?.checked_mul(number("block_size")?))
}

#[cfg(test)]
mod tests {
    use super::vllm_cache_tokens;

    #[test]
    fn the_size_of_vllms_cache_is_read_from_its_metrics() {
        let size = |labels: &str| {
            let help = "# TYPE vllm:cache_config_info gauge";
            vllm_cache_tokens(&format!("{help}\nvllm:cache_config_info{{{labels}}} 1.0\n"))
        };
        let blocks = r#"block_size="16",mamba_block_size="4",num_gpu_blocks="100""#;

        assert_eq!(size(blocks), Some(1600));
        assert_eq!(size(&format!(r#"kv_cache_size_tokens="900",{blocks}"#)), Some(900));
        assert_eq!(size(&format!(r#"kv_cache_size_tokens="None",{blocks}"#)), Some(1600));
        assert_eq!(size(r#"block_size="16",num_gpu_blocks="None""#), None);
        assert_eq!(vllm_cache_tokens("404 page not found"), None);
    }
}
