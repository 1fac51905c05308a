//! A model's sizes, and what follows from them. `config_json.rs` reads them from a model's folder.

use std::sync::Arc;

use arc_ops::Shapes;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tch::{Device, Kind};

use crate::positions::{Llama3Scaling, Yarn};
use crate::transformers::outline::Outline;

/// The shape of a decoder, named as in transformers' `config.json`, and how this run holds it.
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
    /// `lora.targets`, for an architecture that the native backend has.
    #[serde(skip)]
    pub(crate) targets: Vec<String>,
    /// Present exactly if transformers runs the model. The outline is not stored with a run, so a
    /// run can change its backend.
    #[serde(skip)]
    pub(crate) outline: Option<Arc<Outline>>,
    /// The number of ranks that the weights are sharded over, if there are several.
    #[serde(skip)]
    pub(crate) shards: Option<usize>,
}

/// How the weights of the blocks' linear layers are stored. The embedding and the output layer are
/// never quantised.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Quantization {
    /// Unquantised, in the model's dtype.
    #[default]
    None,
    /// In 4-bit NormalFloat, as in QLoRA.
    Nf4,
    /// In 8 bits, with a scale for each row. Matrix multiplications run in FP8 too, which is faster
    /// on an Ada or Hopper GPU.
    Fp8,
}

impl ModelConfig {
    /// Sets the quantisation. A `yarn` that is given replaces the one from `config.json`.
    pub fn varied(self, quantization: Quantization, yarn: Option<Yarn>) -> Self {
        // Qwen3's config adds room for a prompt to the 32,768 positions that it was trained for.
        let is_padded = self.model_type == "qwen3" && self.max_position_embeddings == 40_960;
        let trained_positions = is_padded.then_some(32_768);

        let yarn = yarn.map(|yarn| Yarn {
            original_positions: yarn.original_positions.or(trained_positions),
            ..yarn
        });
        Self { quantization, yarn: yarn.or(self.yarn), ..self }
    }

    pub fn yarn(&self) -> Option<Yarn> {
        self.yarn
    }

    /// Whether `config.json` scales positions in a way that YaRN would replace.
    pub fn has_other_scaling(&self) -> bool {
        self.llama3_scaling.is_some()
    }

    /// The most tokens that one sequence may have.
    pub fn positions(&self) -> usize {
        match self.yarn {
            Some(yarn) => (yarn.factor * self.original_positions() as f64) as usize,
            None => self.max_position_embeddings as usize,
        }
    }

    /// The context length before YaRN stretches it.
    pub(crate) fn original_positions(&self) -> i64 {
        let given = self.yarn.and_then(|yarn| yarn.original_positions);
        given.map_or(self.max_position_embeddings, i64::from)
    }

    /// The keys of `config.json` that turn this model's YaRN on, in transformers 4 and 5.
    pub fn yarn_keys(&self) -> Option<Map<String, Value>> {
        let yarn = self.yarn?;
        let scaling = json!({
            "rope_type": "yarn",
            "factor": yarn.factor,
            "original_max_position_embeddings": self.original_positions(),
            "rope_theta": self.rope_theta,
        });

        let mut keys = Map::new();
        keys.insert("max_position_embeddings".to_owned(), self.positions().into());
        keys.insert("rope_scaling".to_owned(), scaling.clone());
        keys.insert("rope_parameters".to_owned(), scaling);
        Some(keys)
    }

    /// The number of rows in the embedding. Every token id must be below it.
    pub fn vocabulary(&self) -> usize {
        self.vocab_size as usize
    }

    /// How many numbers the KV cache holds for one token.
    pub fn cached_per_token(&self) -> usize {
        let per_layer = 2 * self.num_key_value_heads * self.head_dim;
        (self.attention_layers() * per_layer).max(1) as usize
    }

    /// The number of layers with attention. Any other layers are recurrent.
    pub(crate) fn attention_layers(&self) -> i64 {
        self.outline.as_ref().map_or(self.num_hidden_layers, |outline| outline.attention_layers)
    }

    /// `[H, G, D]`: the number of query heads, the number of key/value heads, and a head's size.
    pub(crate) fn heads(&self) -> [i64; 3] {
        [self.num_attention_heads, self.num_key_value_heads, self.head_dim]
    }

    /// The sizes at which fused operations are checked on the device.
    pub(crate) fn kernel_shapes(&self, options: (Kind, Device), fp8_cache: bool) -> Shapes {
        // Under transformers only the output layer and the optimiser use our operations, so small
        // sizes do for the MLP and attention.
        let inner = if self.is_native() { self.intermediate_size } else { 64 };
        let heads = if self.is_native() { self.heads() } else { [2, 1, 64] };

        Shapes {
            hidden: self.hidden_size,
            inner,
            heads,
            head_norms: self.has_head_norms(),
            vocabulary: self.vocab_size,
            nf4: self.quantization == Quantization::Nf4,
            fp8: self.quantization == Quantization::Fp8,
            fp8_cache,
            options,
        }
    }

    pub(crate) fn has_qkv_bias(&self) -> bool {
        self.model_type == "qwen2"
    }

    /// Whether each head's query and key pass through an RMSNorm.
    pub(crate) fn has_head_norms(&self) -> bool {
        self.model_type == "qwen3"
    }
}
