//! Adapters on disk, in the layout that peft and the inference servers read.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use arc_data::files::{bad_input, read_json, write_json};
use serde_json::{Value, json};

use crate::adapter::{Adapter, LoraSettings};
use crate::config::ModelConfig;
use crate::decoder::Decoder;
use crate::runtime::Runtime;
use crate::weights::{TensorFiles, save_tensors};

pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";

/// The keys of peft's config that do not change what a whole set of matrices computes. Any other
/// must be off, so that a variant which peft adds later is refused too.
const HARMLESS: [&str; 20] = [
    "r",
    "use_rslora",
    "lora_alpha",
    "lora_dropout",
    "target_modules",
    "target_parameters",
    "exclude_modules",
    "fan_in_fan_out",
    "layers_to_transform",
    "layers_pattern",
    "base_model_name_or_path",
    "revision",
    "task_type",
    "inference_mode",
    "auto_mapping",
    "peft_version",
    "megatron_core",
    "qalora_group_size",
    "runtime_config",
    "eva_config",
];

impl Adapter {
    /// Writes the adapter into `folder`. `base` is the hub id or folder of its model.
    pub fn save(&self, folder: &Path, base: &str) -> Result<()> {
        let mut config = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base,
            "r": self.settings.rank,
            "lora_alpha": self.settings.alpha,
            "lora_dropout": 0.0,
            "bias": "none",
        });
        self.config.peft_targets().into_iter().for_each(|(key, value)| config[key] = value);
        write_json(&folder.join(ADAPTER_CONFIG), &config)?;
        save_tensors(&folder.join(ADAPTER_WEIGHTS), &self.matrices(self.values()))
    }

    /// Reads a plain LoRA adapter on the model's target layers. Anything else is refused, since an
    /// adapter that is applied in part gives wrong scores in silence.
    pub fn load(folder: &Path, decoder: &Decoder) -> Result<Self> {
        Self::read(folder, &decoder.config, decoder.runtime)
    }

    /// The same, for a model that is not loaded.
    pub fn read(folder: &Path, config: &ModelConfig, runtime: Runtime) -> Result<Self> {
        let (settings, scale) = stored_settings(folder)?;
        let adapter = Self::zeros(config, runtime, settings);
        let files = TensorFiles::open(&folder.join(ADAPTER_WEIGHTS))?;
        let mut unused = files.shapes();
        for (name, mut matrix) in adapter.matrices(adapter.values()) {
            unused.remove(&name).ok_or_else(|| refusal(folder, &format!("is missing {name}")))?;
            files.read_into(&name, &mut matrix)?;
            // `lora.alpha` is a whole number, so `B` takes what is left of the stored scale.
            if scale != adapter.scale() && name.ends_with("lora_B.weight") {
                matrix *= scale / adapter.scale();
            }
        }
        match unused.keys().next() {
            Some(name) => Err(refusal(folder, &format!("has the extra tensor {name}"))),
            None => Ok(adapter),
        }
    }
}

impl LoraSettings {
    /// For rsLoRA or a fractional alpha, the alpha is the whole number that comes nearest in effect.
    pub fn of_adapter(folder: &Path) -> Result<Self> {
        Ok(stored_settings(folder)?.0)
    }
}

/// The settings, and the exact factor of the update.
fn stored_settings(folder: &Path) -> Result<(LoraSettings, f64)> {
    let config: Value = read_json(&folder.join(ADAPTER_CONFIG))?;
    let mut settings = config.as_object().into_iter().flatten();
    if let Some((key, value)) = settings.find(|(key, value)| !is_plain_lora(key, value)) {
        let message = format!(
            "the adapter in {} sets `{key}` to {:.60}",
            folder.display(),
            value.to_string()
        );
        let hint = "arc-train reads plain LoRA and rsLoRA; merge this one into its base with peft's \
            `merge_and_unload`, and name the result as `model.name`";
        return Err(bad_input(message, hint));
    }
    let number = |key: &str, is_usable: fn(f64) -> bool| {
        let number = config[key].as_f64().filter(|&n| n > 0.0 && n <= 4096.0 && is_usable(n));
        number.ok_or_else(|| refusal(folder, &format!("has no usable `{key}`")))
    };
    let rank = number("r", |rank| rank.fract() == 0.0)?;
    let divisor = if config["use_rslora"] == true { rank.sqrt() } else { rank };
    let scale = number("lora_alpha", |_| true)? / divisor;
    let alpha = (scale * rank).round().max(1.0);
    Ok((LoraSettings { rank: rank as u32, alpha: alpha as u32 }, scale))
}

/// The `lora.targets` of an adapter that is on only some of a Llama's seven projections.
pub fn partial_targets(folder: &Path) -> Result<Option<Vec<String>>> {
    const ALL: [&str; 7] =
        ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"];
    let tensors = TensorFiles::open(&folder.join(ADAPTER_WEIGHTS))?.shapes();
    let layers: BTreeSet<&str> =
        tensors.keys().filter_map(|name| name.rsplit('.').nth(2)).collect();
    let is_partial = layers.len() < ALL.len() && layers.iter().all(|layer| ALL.contains(layer));
    Ok(is_partial.then(|| layers.into_iter().map(str::to_owned).collect()))
}

fn is_plain_lora(key: &str, value: &Value) -> bool {
    let usual: &[Value] = match key {
        "peft_type" => &[json!("LORA")],
        "bias" => &[json!("none")],
        // PiSSA, OLoRA, CorDA and LoftQ change the base, and their matrices need that base.
        "init_lora_weights" => &[json!(true), json!("gaussian"), json!("orthogonal"), json!("eva")],
        _ => &[json!({}), json!([])],
    };
    value.is_null() || *value == false || usual.contains(value) || HARMLESS.contains(&key)
}

fn refusal(folder: &Path, cause: &str) -> anyhow::Error {
    let message = format!("the adapter in {} {cause}", folder.display());
    bad_input(message, "arc-train reads plain LoRA on exactly the layers of `lora.targets`")
}
