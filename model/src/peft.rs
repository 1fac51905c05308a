//! Adapters on disk, in the layout that peft and the inference servers read.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use arc_data::files::{bad_input, read_json, write_json};
use serde_json::{Value, json};

use crate::adapter::{Adapter, LORA_B, LoraSettings};
use crate::config::ModelConfig;
use crate::decoder::Decoder;
use crate::runtime::Runtime;
use crate::weights::{TensorFiles, save_tensors};

pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";

/// The largest rank or alpha that a stored adapter may have.
const LARGEST_SETTING: f64 = 4096.0;

/// The keys of peft's config that may have any value: they are either read here, or do not change
/// what a complete set of matrices computes. Every other key must be off, so that a variant of LoRA
/// which peft adds later is refused too.
const HARMLESS_KEYS: [&str; 20] = [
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
        for (key, value) in self.config.peft_targets() {
            config[key] = value;
        }

        write_json(&folder.join(ADAPTER_CONFIG), &config)?;
        save_tensors(&folder.join(ADAPTER_WEIGHTS), &self.matrices(self.values()))
    }

    /// Reads a plain LoRA adapter on the model's target layers. Any other adapter is refused, since
    /// one that is only partly applied would silently give wrong scores.
    pub fn load(folder: &Path, decoder: &Decoder) -> Result<Self> {
        Self::read(folder, &decoder.config, decoder.runtime)
    }

    /// As [`Adapter::load`], for a model that is not loaded.
    pub fn read(folder: &Path, config: &ModelConfig, runtime: Runtime) -> Result<Self> {
        let stored = StoredSettings::read(folder)?;
        let adapter = Self::zeros(config, runtime, stored.settings);
        let files = TensorFiles::open(&folder.join(ADAPTER_WEIGHTS))?;

        let mut unread = files.shapes();
        for (name, mut matrix) in adapter.matrices(adapter.values()) {
            if unread.remove(&name).is_none() {
                return Err(refusal(folder, &format!("is missing {name}")));
            }
            files.read_into(&name, &mut matrix)?;
            // `lora.alpha` is a whole number, so `B` absorbs the rest of the stored scale.
            if stored.scale != adapter.scale() && name.ends_with(LORA_B) {
                matrix *= stored.scale / adapter.scale();
            }
        }

        if let Some(name) = unread.keys().next() {
            return Err(refusal(folder, &format!("has the extra tensor {name}")));
        }
        Ok(adapter)
    }
}

impl LoraSettings {
    /// The settings of the adapter in `folder`. For rsLoRA or a fractional alpha, the alpha is the
    /// whole number that gives the nearest scale.
    pub fn of_adapter(folder: &Path) -> Result<Self> {
        Ok(StoredSettings::read(folder)?.settings)
    }
}

/// What an `adapter_config.json` says.
struct StoredSettings {
    settings: LoraSettings,
    /// The exact factor of the update, which the whole numbers in `settings` may only approximate.
    scale: f64,
}

impl StoredSettings {
    fn read(folder: &Path) -> Result<Self> {
        let config: Value = read_json(&folder.join(ADAPTER_CONFIG))?;
        refuse_other_variants(folder, &config)?;

        let number = |key: &str| {
            config[key].as_f64().filter(|&number| number > 0.0 && number <= LARGEST_SETTING)
        };
        let Some(rank) = number("r").filter(|rank| rank.fract() == 0.0) else {
            return Err(refusal(folder, "has no usable `r`"));
        };
        let Some(stored_alpha) = number("lora_alpha") else {
            return Err(refusal(folder, "has no usable `lora_alpha`"));
        };

        let divisor = if config["use_rslora"] == true { rank.sqrt() } else { rank };
        let scale = stored_alpha / divisor;
        let alpha = (scale * rank).round().max(1.0);
        Ok(Self { settings: LoraSettings { rank: rank as u32, alpha: alpha as u32 }, scale })
    }
}

/// The `lora.targets` of the adapter in `folder`, if it is on some but not all of a Llama's seven
/// projections, and on nothing else.
pub fn partial_targets(folder: &Path) -> Result<Option<Vec<String>>> {
    const PROJECTIONS: [&str; 7] =
        ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"];

    // A tensor's name ends like `.q_proj.lora_A.weight`.
    let tensors = TensorFiles::open(&folder.join(ADAPTER_WEIGHTS))?.shapes();
    let adapted: BTreeSet<&str> =
        tensors.keys().filter_map(|name| name.rsplit('.').nth(2)).collect();

    let is_partial =
        adapted.len() < PROJECTIONS.len() && adapted.iter().all(|name| PROJECTIONS.contains(name));
    Ok(is_partial.then(|| adapted.into_iter().map(str::to_owned).collect()))
}

/// Refuses a config that turns on DoRA, trained biases or anything else beyond LoRA and rsLoRA.
fn refuse_other_variants(folder: &Path, config: &Value) -> Result<()> {
    for (key, value) in config.as_object().into_iter().flatten() {
        if !is_plain_lora(key, value) {
            let value = value.to_string();
            let message =
                format!("the adapter in {} sets `{key}` to {value:.60}", folder.display());
            let hint = "arc-train reads plain LoRA and rsLoRA; merge this adapter into its base \
                model with peft's `merge_and_unload`, and name the result as `model.name`";
            return Err(bad_input(message, hint));
        }
    }
    Ok(())
}

fn is_plain_lora(key: &str, value: &Value) -> bool {
    let is_off = value.is_null() || *value == false;
    let allowed: &[Value] = match key {
        "peft_type" => &[json!("LORA")],
        "bias" => &[json!("none")],
        // PiSSA, OLoRA, CorDA and LoftQ change the base model, and their matrices need that change.
        "init_lora_weights" => &[json!(true), json!("gaussian"), json!("orthogonal"), json!("eva")],
        _ => &[json!({}), json!([])],
    };
    is_off || allowed.contains(value) || HARMLESS_KEYS.contains(&key)
}

fn refusal(folder: &Path, cause: &str) -> anyhow::Error {
    let message = format!("the adapter in {} {cause}", folder.display());
    bad_input(message, "arc-train reads plain LoRA on exactly the layers of `lora.targets`")
}
