//! One sampling server.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use arc_data::files::read_json;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::CancellationToken;
use crate::servers::api::{CompletionRequest, Sampled, ServerApi};
use crate::servers::environment::admin_key;
use crate::servers::http::Client;
use crate::servers::settings::ServerSettings;

const ASKING: Duration = Duration::from_secs(30);
const LOADING: Duration = Duration::from_secs(600);
const UNLOADING: Duration = Duration::from_secs(5);

/// What a server reports of its base model.
#[derive(Clone, Debug)]
pub struct Base {
    pub url: String,
    pub max_tokens: Option<usize>,
    /// The name and the folder that it gives its base.
    pub names: [String; 2],
    /// Its quantisation, if its settings, its model's config or its model's name show one.
    pub quantization: Option<String>,
}

pub(crate) struct Server {
    pub(crate) client: Client,
    /// For loading and unloading adapters.
    admin: Client,
    api: ServerApi,
    timeout: Duration,
    /// After a restart every episode finds its adapter missing, and one of them is to load it.
    loading: Mutex<()>,
}

impl Server {
    pub(crate) fn new(
        url: &str,
        settings: &ServerSettings,
        key: &str,
        cancellation: &CancellationToken,
    ) -> Result<Self> {
        let url = url.trim_end_matches('/').trim_end_matches("/v1");
        let client = Client::new(url, Some(key.to_owned()), cancellation)?;
        Ok(Self {
            admin: client.with_key(admin_key().filter(|_| settings.api == ServerApi::Sglang)),
            client,
            api: settings.api,
            timeout: Duration::from_secs_f64(settings.timeout_seconds),
            loading: Mutex::default(),
        })
    }

    pub(crate) fn base(&self) -> Result<Base> {
        let base = self.base_card()?;
        let root = base["root"].as_str().unwrap_or_default();
        let settings = match self.api {
            ServerApi::Sglang => self.client.call("/server_info", None, ASKING).unwrap_or_default(),
            _ => Value::Null,
        };
        let config: Value = read_json(&Path::new(root).join("config.json")).unwrap_or_default();
        let name = root.rsplit('/').next().unwrap_or_default().to_lowercase();
        let marks = ["awq", "gptq", "fp8", "fp4", "int4", "int8", "4bit", "8bit", "gguf"];
        let signs = [
            settings["quantization"].as_str(),
            config["quantization_config"]["quant_method"].as_str(),
            marks.into_iter().find(|mark| name.split(['-', '_', '.']).any(|part| part == *mark)),
        ];
        Ok(Base {
            url: self.client.url.clone(),
            names: ["id", "root"].map(|key| base[key].as_str().unwrap_or_default().to_owned()),
            max_tokens: base["max_model_len"].as_u64().map(|tokens| tokens as usize),
            quantization: signs.into_iter().flatten().next().map(Into::into),
        })
    }

    /// Loads the adapter in `folder`, unless the server has one of that name. True if it had not.
    pub(crate) fn ensure_loaded(&self, name: &str, folder: &Path) -> Result<bool> {
        let _turn = self.loading.lock();
        let is_missing = self.models()?.iter().all(|model| model["id"] != name);
        if is_missing {
            let path = format!("{}/load_lora_adapter", self.api.adapter_prefix());
            let mut body = json!({"lora_name": name, "lora_path": folder.to_string_lossy()});
            let peft: Value = read_json(&folder.join("adapter_config.json")).unwrap_or_default();
            // peft stacks the experts' matrices, and vLLM cannot tell that from the file.
            if self.api == ServerApi::Vllm && peft["target_parameters"].is_array() {
                body["is_3d_lora_weight"] = true.into();
            }
            self.admin.call(&path, Some(&body), LOADING)?;
        }
        Ok(is_missing)
    }

    /// A server that misses this drops the adapter when it needs the room.
    pub(crate) fn unload(&self, name: &str) {
        let url = format!("{}{}/unload_lora_adapter", self.client.url, self.api.adapter_prefix());
        let _ = self.admin.exchange(url, Some(json!({"lora_name": name}).to_string()), UNLOADING);
    }

    pub(crate) fn complete(&self, request: &CompletionRequest) -> Result<Sampled> {
        let (path, body) = self.api.request(request);
        let answer = self.client.call(path, Some(&body), self.timeout)?;
        self.api.read(&answer).with_context(|| self.client.url.clone())
    }

    pub(crate) fn base_card(&self) -> Result<Value> {
        Ok(self.models()?.into_iter().find(|model| model["parent"].is_null()).unwrap_or_default())
    }

    fn models(&self) -> Result<Vec<Value>> {
        let answer = self.client.call("/v1/models", None, ASKING)?;
        let models = answer["data"].as_array().cloned();
        models.with_context(|| format!("{} lists no models", self.client.url))
    }
}
