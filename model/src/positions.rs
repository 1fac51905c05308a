//! The settings of the two kinds of RoPE scaling that the native backend has, YaRN and Llama 3's,
//! and how `config.json` spells them. `native/rope.rs` applies them.
//!
//! RoPE rotates pairs of a head's dimensions, each pair at its own frequency. Both kinds of scaling
//! sort the pairs by how many full turns they make over the original context length.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// YaRN's `beta_fast`. A pair that turns more often than this keeps its frequency.
pub(crate) const FAST_TURNS: f64 = 32.0;
/// YaRN's `beta_slow`. A pair that turns less often than this is slowed by the whole factor.
pub(crate) const SLOW_TURNS: f64 = 1.0;

/// Extends a model's context length with YaRN: the `model.yarn` table of a config.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as { factor = 4.0 }")]
pub struct Yarn {
    /// The context length becomes this many times `original_positions`.
    pub factor: f64,
    /// The context length that the model was trained for. The default is the model's
    /// `max_position_embeddings`, or 32,768 for a Qwen3 whose config says 40,960.
    pub original_positions: Option<u32>,
}

/// The RoPE scaling of Llama 3.1 and later. A pair that turns fewer than `low_freq_factor` times is
/// slowed by `factor`. A pair that turns more than `high_freq_factor` times keeps its frequency.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Llama3Scaling {
    pub(crate) factor: f64,
    pub(crate) low_freq_factor: f64,
    pub(crate) high_freq_factor: f64,
    pub(crate) original_max_position_embeddings: f64,
}

/// The scaling that a `config.json` asks for. At most one field is set.
#[derive(Default)]
pub(crate) struct StoredScaling {
    pub(crate) yarn: Option<Yarn>,
    pub(crate) llama3: Option<Llama3Scaling>,
}

impl StoredScaling {
    /// The error says which part of the scaling is not supported.
    pub(crate) fn read(config: &Value) -> Result<Self, String> {
        // transformers 4 writes `rope_scaling`, and transformers 5 writes `rope_parameters`.
        for rope in [&config["rope_scaling"], &config["rope_parameters"]] {
            match rope["rope_type"].as_str().or(rope["type"].as_str()) {
                None | Some("default") => {}
                Some("yarn") => return Ok(Self { yarn: Some(read_yarn(rope)?), llama3: None }),
                Some("llama3") => return Ok(Self { yarn: None, llama3: Some(read_llama3(rope)?) }),
                Some(kind) => return Err(format!("`{kind}` position scaling is not supported")),
            }
        }
        Ok(Self::default())
    }
}

fn read_llama3(rope: &Value) -> Result<Llama3Scaling, String> {
    if let Ok(scaling) = Llama3Scaling::deserialize(rope)
        && scaling.factor >= 1.0
        && scaling.high_freq_factor > scaling.low_freq_factor
    {
        return Ok(scaling);
    }
    Err("its `llama3` position scaling has no usable factors".to_owned())
}

fn read_yarn(rope: &Value) -> Result<Yarn, String> {
    for (key, value) in rope.as_object().into_iter().flatten() {
        if !value.is_null() && !is_supported_yarn_option(key, value) {
            return Err(format!("YaRN with `{key}` is not supported"));
        }
    }

    let factor = rope["factor"]
        .as_f64()
        .filter(|factor| (1.0..=1024.0).contains(factor))
        .ok_or("its YaRN has no usable `factor`")?;
    let original_positions = rope["original_max_position_embeddings"]
        .as_u64()
        .and_then(|positions| positions.try_into().ok());
    Ok(Yarn { factor, original_positions })
}

/// Only the default variant of YaRN is implemented.
fn is_supported_yarn_option(key: &str, value: &Value) -> bool {
    match key {
        "beta_fast" => value.as_f64() == Some(FAST_TURNS),
        "beta_slow" => value.as_f64() == Some(SLOW_TURNS),
        "truncate" => *value == true,
        "attention_factor" | "mscale" | "mscale_all_dim" => false,
        _ => true,
    }
}
