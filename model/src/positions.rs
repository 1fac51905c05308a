//! The ways of scaling positions that the native decoder has.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// YaRN leaves alone a pair of numbers that turns more often than this over the original
/// positions, and slows one that turns less often than [`SLOW_TURNS`] by the whole factor.
pub(crate) const FAST_TURNS: f64 = 32.0;
pub(crate) const SLOW_TURNS: f64 = 1.0;

/// Stretches a model's positions: the `model.yarn` table of a config.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as { factor = 4.0 }")]
pub struct Yarn {
    /// How many times more positions there are.
    pub factor: f64,
    /// The length that the model was trained for. By default its `max_position_embeddings`, but
    /// 32,768 for a Qwen3 that has 40,960 there.
    pub original_positions: Option<u32>,
}

/// That of Llama 3.1 and later. A pair that turns less than `low_freq_factor` times over the
/// original positions is slowed by `factor`, and one above `high_freq_factor` not at all.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Llama3Scaling {
    pub(crate) factor: f64,
    pub(crate) low_freq_factor: f64,
    pub(crate) high_freq_factor: f64,
    pub(crate) original_max_position_embeddings: f64,
}

/// What a `config.json` asks for. It is at most one of the two.
pub(crate) fn stored_scaling(
    json: &Value,
) -> Result<(Option<Yarn>, Option<Llama3Scaling>), String> {
    let scaled = [&json["rope_scaling"], &json["rope_parameters"]].into_iter().find_map(|rope| {
        let kind = rope["rope_type"].as_str().or(rope["type"].as_str())?;
        (kind != "default").then_some((kind, rope))
    });
    match scaled {
        None => Ok((None, None)),
        Some(("yarn", rope)) => Ok((Some(stored_yarn(rope)?), None)),
        Some(("llama3", rope)) => {
            let scaling = Llama3Scaling::deserialize(rope).ok();
            let usable =
                scaling.filter(|it| it.factor >= 1.0 && it.high_freq_factor > it.low_freq_factor);
            Ok((None, Some(usable.ok_or("its `llama3` position scaling has no usable factors")?)))
        }
        Some((kind, _)) => Err(format!("`{kind}` position scaling is not supported")),
    }
}

fn stored_yarn(rope: &Value) -> Result<Yarn, String> {
    let is_usual = |key: &str, value: &Value| match key {
        "beta_fast" => value.as_f64() == Some(FAST_TURNS),
        "beta_slow" => value.as_f64() == Some(SLOW_TURNS),
        "truncate" => *value == true,
        _ => !["attention_factor", "mscale", "mscale_all_dim"].contains(&key),
    };
    let mut keys = rope.as_object().into_iter().flatten();
    if let Some((key, _)) = keys.find(|(key, value)| !value.is_null() && !is_usual(key, value)) {
        return Err(format!("YaRN with `{key}` is not supported"));
    }
    let factor = rope["factor"].as_f64().filter(|factor| (1.0..=1024.0).contains(factor));
    let original = rope["original_max_position_embeddings"].as_u64();
    let factor = factor.ok_or("its YaRN has no usable `factor`")?;
    Ok(Yarn { factor, original_positions: original.and_then(|n| n.try_into().ok()) })
}
