//! Reads a model's `config.json` for the native backend, and refuses what that backend lacks.

use std::path::Path;

use anyhow::Result;
use arc_data::files::{bad_input, read_json};
use serde_json::{Value, json};

use crate::config::ModelConfig;
use crate::positions::StoredScaling;

const NATIVE_ARCHITECTURES: [&str; 3] = ["qwen3", "qwen2", "llama"];
/// Keys of `config.json` that must not be `true`.
const UNSUPPORTED_SWITCHES: [&str; 4] =
    ["attention_bias", "mlp_bias", "use_sliding_window", "rope_interleaved"];

impl ModelConfig {
    /// Reads `config.json` as transformers 4 or 5 writes it, and refuses what the native backend
    /// does not implement.
    pub fn load(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        Self::from_json(read_json(&path)?).map_err(|cause| {
            let hint = "the native back end runs dense, unquantised Qwen3, Qwen2 and Llama models, \
                such as Qwen/Qwen3-14B; for others, leave out `model.backend`";
            bad_input(format!("{}: {cause}", path.display()), hint)
        })
    }

    /// The config of Qwen3-14B, for checking the kernels without any model files.
    pub fn qwen3_14b() -> Self {
        let sizes = json!({
            "model_type": "qwen3",
            "vocab_size": 151_936,
            "max_position_embeddings": 40_960,
            "hidden_size": 5120,
            "intermediate_size": 17_408,
            "num_hidden_layers": 40,
            "num_attention_heads": 40,
            "num_key_value_heads": 8,
            "rope_theta": 1e6,
        });
        Self::from_json(sizes).expect("the sizes are consistent")
    }

    /// Why the native backend cannot run the folder's model, or `None` if it can.
    pub fn why_not_native(folder: &Path) -> Result<Option<String>> {
        let json = read_json(&folder.join("config.json"))?;
        if let Some(feature) = unsupported_feature(&json) {
            return Ok(Some(format!("{feature} is not supported")));
        }
        Ok(StoredScaling::read(&json).err())
    }

    fn from_json(mut json: Value) -> Result<Self, String> {
        if !json["model_type"].is_string() {
            return Err("`model_type` is missing".to_owned());
        }
        if let Some(feature) = unsupported_feature(&json) {
            return Err(format!("{feature} is not supported"));
        }

        // transformers 5 has RoPE's base in `rope_parameters`, which wins over the top-level key.
        if let Some(theta) = json["rope_parameters"]["rope_theta"].as_f64() {
            json["rope_theta"] = theta.into();
        }
        fill_defaults(&mut json);

        let scaling = StoredScaling::read(&json)?;
        let sizes = serde_path_to_error::deserialize(json).map_err(|error| error.to_string())?;
        let config = Self { yarn: scaling.yarn, llama3_scaling: scaling.llama3, ..sizes };
        if !config.has_possible_sizes() {
            return Err("its sizes are impossible".to_owned());
        }
        Ok(config)
    }

    fn has_possible_sizes(&self) -> bool {
        let large_sizes = [self.vocab_size, self.hidden_size, self.intermediate_size];
        let small_sizes = [
            self.num_attention_heads,
            self.num_key_value_heads,
            self.head_dim,
            self.num_hidden_layers,
        ];

        large_sizes.iter().all(|size| (1..1 << 22).contains(size))
            && small_sizes.iter().all(|size| (1..1 << 12).contains(size))
            && self.max_position_embeddings > 0
            && self.num_attention_heads % self.num_key_value_heads == 0
            && self.head_dim % 2 == 0
    }
}

/// Fills in the keys that a `config.json` may leave out.
fn fill_defaults(json: &mut Value) {
    let heads = json["num_attention_heads"].as_i64().unwrap_or(1).max(1);
    let hidden_size = json["hidden_size"].as_i64().unwrap_or(0);
    let head_dim = if json["model_type"] == "qwen3" { 128 } else { hidden_size / heads };

    let defaults: [(&str, Value); 5] = [
        ("num_key_value_heads", heads.into()),
        ("head_dim", head_dim.into()),
        ("rms_norm_eps", 1e-6.into()),
        ("rope_theta", 10_000.0.into()),
        ("tie_word_embeddings", false.into()),
    ];
    for (key, default) in defaults {
        if json[key].is_null() {
            json[key] = default;
        }
    }
}

/// Names the first thing in a `config.json` that the native backend lacks, position scaling aside.
fn unsupported_feature(json: &Value) -> Option<String> {
    if let Some(name) = json["model_type"].as_str()
        && !NATIVE_ARCHITECTURES.contains(&name)
    {
        return Some(format!("the architecture `{name}`"));
    }
    if let Some(key) = UNSUPPORTED_SWITCHES.into_iter().find(|key| json[key] == true) {
        return Some(format!("`{key}`"));
    }
    if !json["quantization_config"].is_null() {
        return Some("a quantised checkpoint".to_owned());
    }
    if let Some(activation) = json["hidden_act"].as_str()
        && activation != "silu"
    {
        return Some(format!("the activation `{activation}`"));
    }
    None
}
