use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use arc_data::files::{bad_input, read_json};
use arc_ops::Shapes;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tch::{Device, Kind};

use crate::positions::{Llama3Scaling, Yarn, stored_scaling};
use crate::transformers::outline::Outline;

/// The shape of a decoder, named as in transformers' `config.json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelConfig {
    pub(crate) model_type: String,
    pub(crate) vocab_size: i64,
    pub(crate) hidden_size: i64,
    pub(crate) intermediate_size: i64,
    pub(crate) num_hidden_layers: i64,
    pub(crate) num_attention_heads: i64,
    pub(crate) num_key_value_heads: i64,
    pub(crate) head_dim: i64,
    pub(crate) max_position_embeddings: i64,
    pub(crate) rms_norm_eps: f64,
    pub(crate) rope_theta: f64,
    pub(crate) tie_word_embeddings: bool,
    #[serde(skip_deserializing)]
    pub(crate) yarn: Option<Yarn>,
    #[serde(skip_deserializing)]
    pub(crate) quantization: Quantization,
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    pub(crate) llama3_scaling: Option<Llama3Scaling>,
    /// `lora.targets`, for an architecture that the native decoder has.
    #[serde(skip)]
    pub(crate) targets: Vec<String>,
    /// Set for the transformers back end. It is not stored, so a run can change its back end.
    #[serde(skip)]
    pub(crate) outline: Option<Arc<Outline>>,
    /// The ranks that share the weights, if several do.
    #[serde(skip)]
    pub(crate) shards: Option<usize>,
}

/// How the blocks' linear layers are held. The embedding and the output layer are never quantised.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Quantization {
    /// In the model's number type.
    #[default]
    None,
    /// In 4 bits, as QLoRA has them.
    Nf4,
    /// In 8 bits with a scale for each row. Their products are in FP8 too, which is quicker on an
    /// Ada or Hopper GPU.
    Fp8,
}

/// A linear layer of a block: its name in a checkpoint, and the size of its output.
pub(crate) type Projection = (&'static str, i64);

impl ModelConfig {
    /// Reads `config.json` as transformers 4 or 5 writes it, and refuses what the native back
    /// end does not implement.
    pub fn load(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        Self::from_json(read_json(&path)?).map_err(|cause| {
            let hint = "the native back end runs dense, unquantised Qwen3, Qwen2 and Llama models, \
                such as Qwen/Qwen3-14B; for others, leave out `model.backend`";
            bad_input(format!("{}: {cause}", path.display()), hint)
        })
    }

    /// The target model's, for a check of the kernels without any files.
    pub fn qwen3_14b() -> Self {
        let sizes = json!({
            "model_type": "qwen3", "vocab_size": 151_936, "max_position_embeddings": 40_960,
            "hidden_size": 5120, "intermediate_size": 17_408, "num_hidden_layers": 40,
            "num_attention_heads": 40, "num_key_value_heads": 8, "rope_theta": 1e6,
        });
        Self::from_json(sizes).expect("the sizes are consistent")
    }

    /// Why the native back end cannot run the folder's model, if it cannot.
    pub fn why_not_native(folder: &Path) -> Result<Option<String>> {
        let json = read_json(&folder.join("config.json"))?;
        let feature =
            unsupported_feature(&json).map(|feature| format!("{feature} is not supported"));
        Ok(feature.or_else(|| stored_scaling(&json).err()))
    }

    fn from_json(mut json: Value) -> Result<Self, String> {
        let is_qwen3 = json["model_type"].as_str().ok_or("`model_type` is missing")? == "qwen3";
        if let Some(feature) = unsupported_feature(&json) {
            return Err(format!("{feature} is not supported"));
        }
        let heads = json["num_attention_heads"].as_i64().unwrap_or(1).max(1);
        let head_dim =
            if is_qwen3 { 128 } else { json["hidden_size"].as_i64().unwrap_or(0) / heads };
        // transformers 5 moved the base into `rope_parameters`, which wins over the older key.
        if let Some(theta) = json["rope_parameters"]["rope_theta"].as_f64() {
            json["rope_theta"] = theta.into();
        }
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
        let (yarn, llama3_scaling) = stored_scaling(&json)?;
        let sizes = serde_path_to_error::deserialize(json).map_err(|error| error.to_string())?;
        let config = Self { yarn, llama3_scaling, ..sizes };
        if config.is_consistent() { Ok(config) } else { Err("its sizes are impossible".to_owned()) }
    }

    fn is_consistent(&self) -> bool {
        let widths = [self.vocab_size, self.hidden_size, self.intermediate_size];
        let heads = [self.num_attention_heads, self.num_key_value_heads, self.head_dim];
        widths.iter().all(|size| (1..1 << 22).contains(size))
            && heads.iter().chain([&self.num_hidden_layers]).all(|size| (1..1 << 12).contains(size))
            && self.max_position_embeddings > 0
            && self.num_attention_heads % self.num_key_value_heads == 0
            && self.head_dim % 2 == 0
    }

    /// The same model held in another way, or with other position scaling than its own.
    pub fn varied(self, quantization: Quantization, yarn: Option<Yarn>) -> Self {
        // Qwen3's config adds room for a prompt to the 32,768 positions that it was trained for.
        let is_padded = self.model_type == "qwen3" && self.max_position_embeddings == 40_960;
        let trained = is_padded.then_some(32_768);
        let yarn = yarn
            .map(|yarn| Yarn { original_positions: yarn.original_positions.or(trained), ..yarn });
        Self { quantization, yarn: yarn.or(self.yarn), ..self }
    }

    pub fn yarn(&self) -> Option<Yarn> {
        self.yarn
    }

    /// The most tokens that one sequence may have.
    pub fn positions(&self) -> usize {
        match self.yarn {
            Some(yarn) => (yarn.factor * self.original_positions() as f64) as usize,
            None => self.max_position_embeddings as usize,
        }
    }

    pub(crate) fn original_positions(&self) -> i64 {
        let given = self.yarn.and_then(|yarn| yarn.original_positions);
        given.map_or(self.max_position_embeddings, i64::from)
    }

    /// The keys of `config.json` that turn this model's YaRN on, in transformers 4 and 5.
    pub fn yarn_keys(&self) -> Option<Map<String, Value>> {
        let scaling = json!({
            "rope_type": "yarn",
            "factor": self.yarn?.factor,
            "original_max_position_embeddings": self.original_positions(),
            "rope_theta": self.rope_theta,
        });
        let keys = [
            ("max_position_embeddings", self.positions().into()),
            ("rope_scaling", scaling.clone()),
            ("rope_parameters", scaling),
        ];
        Some(keys.into_iter().map(|(key, value)| (key.to_owned(), value)).collect())
    }

    /// The number of rows in the embedding, which no token id may reach.
    pub fn vocabulary(&self) -> usize {
        self.vocab_size as usize
    }

    pub fn parameters(&self) -> u64 {
        if let Some(outline) = &self.outline {
            return outline.parameters as u64;
        }
        let biases =
            if self.has_qkv_bias() { self.product_sizes()[0] / self.hidden_size } else { 0 };
        let head_norms = if self.has_head_norms() { 2 * self.head_dim } else { 0 };
        let layer = self.product_sizes().iter().sum::<i64>() + 2 * self.hidden_size;
        let tables = if self.tie_word_embeddings { 1 } else { 2 };
        let outside = (tables * self.vocab_size + 1) * self.hidden_size;
        (self.num_hidden_layers * (layer + head_norms + biases) + outside) as u64
    }

    /// How many numbers the sampler's cache holds for one token.
    pub fn cached_per_token(&self) -> usize {
        (self.attention_layers() * 2 * self.num_key_value_heads * self.head_dim).max(1) as usize
    }

    /// The others are recurrent.
    pub(crate) fn attention_layers(&self) -> i64 {
        self.outline.as_ref().map_or(self.num_hidden_layers, |outline| outline.attention_layers)
    }

    /// Whether the native back end runs it, and not transformers.
    pub fn is_native(&self) -> bool {
        self.outline.is_none()
    }

    /// Whether only transformers has the architecture.
    pub fn is_foreign(&self) -> bool {
        self.foreign_outline().is_some()
    }

    pub(crate) fn foreign_outline(&self) -> Option<&Outline> {
        self.outline.as_deref().filter(|outline| outline.is_foreign)
    }

    /// The same model of the transformers back end, with its weights shared by so many ranks.
    pub fn sharded(self, ranks: usize) -> Self {
        Self { shards: Some(ranks).filter(|ranks| *ranks > 1 && !self.is_native()), ..self }
    }

    /// Whether `config.json` scales positions in a way that YaRN would replace.
    pub fn has_other_scaling(&self) -> bool {
        self.llama3_scaling.is_some()
    }

    /// `[H, G, D]`
    pub(crate) fn heads(&self) -> [i64; 3] {
        [self.num_attention_heads, self.num_key_value_heads, self.head_dim]
    }

    pub(crate) fn shapes(&self, options: (Kind, Device)) -> Shapes {
        // Under transformers, only the output layer and the optimiser use our operations.
        let (inner, heads) = if self.is_native() {
            (self.intermediate_size, self.heads())
        } else {
            (64, [2, 1, 64])
        };
        Shapes {
            hidden: self.hidden_size,
            inner,
            heads,
            head_norms: self.has_head_norms(),
            vocabulary: self.vocab_size,
            nf4: self.quantization == Quantization::Nf4,
            fp8: self.quantization == Quantization::Fp8,
            options,
        }
    }

    /// The weights of each of a block's products.
    pub(crate) fn product_sizes(&self) -> [i64; 4] {
        self.projections().map(|(inputs, parts)| inputs * parts.iter().map(|(_, n)| n).sum::<i64>())
    }

    pub(crate) fn has_qkv_bias(&self) -> bool {
        self.model_type == "qwen2"
    }

    pub(crate) fn has_head_norms(&self) -> bool {
        self.model_type == "qwen3"
    }

    /// A block's linear layers, grouped by the input that they share, with that input's size.
    /// Each group is one matrix product.
    pub(crate) fn projections(&self) -> [(i64, Vec<Projection>); 4] {
        let (hidden, inner) = (self.hidden_size, self.intermediate_size);
        let queries = self.num_attention_heads * self.head_dim;
        let keys = self.num_key_value_heads * self.head_dim;
        let qkv =
            [("self_attn.q_proj", queries), ("self_attn.k_proj", keys), ("self_attn.v_proj", keys)];
        [
            (hidden, qkv.into()),
            (queries, vec![("self_attn.o_proj", hidden)]),
            (hidden, vec![("mlp.gate_proj", inner), ("mlp.up_proj", inner)]),
            (inner, vec![("mlp.down_proj", hidden)]),
        ]
    }
}

fn unsupported_feature(json: &Value) -> Option<String> {
    let unknown = |name: &&str| !["qwen3", "qwen2", "llama"].contains(name);
    if let Some(name) = json["model_type"].as_str().filter(unknown) {
        return Some(format!("the architecture `{name}`"));
    }
    let switches = ["attention_bias", "mlp_bias", "use_sliding_window", "rope_interleaved"];
    if let Some(key) = switches.into_iter().find(|key| json[key] == true) {
        return Some(format!("`{key}`"));
    }
    if !json["quantization_config"].is_null() {
        return Some("a quantised checkpoint".to_owned());
    }
    if let Some(activation) = json["hidden_act"].as_str().filter(|name| *name != "silu") {
        return Some(format!("the activation `{activation}`"));
    }
    None
}
