//! Adapters on disk, in the layout that peft and the inference servers read.

use std::path::Path;

use anyhow::Result;
use arc_files::{bad_input, read_json, write_json};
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
const HARMLESS: [&str; 19] = [
    "r",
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
        let adapter = Self::zeros(config, runtime, LoraSettings::of_adapter(folder)?);
        let files = TensorFiles::open(&folder.join(ADAPTER_WEIGHTS))?;
        let mut unused = files.shapes();
        for (name, mut matrix) in adapter.matrices(adapter.values()) {
            unused.remove(&name).ok_or_else(|| refusal(folder, &format!("is missing {name}")))?;
            files.read_into(&name, &mut matrix)?;
        }
        match unused.keys().next() {
            Some(name) => Err(refusal(folder, &format!("has the extra tensor {name}"))),
            None => Ok(adapter),
        }
    }
}

impl LoraSettings {
    pub fn of_adapter(folder: &Path) -> Result<Self> {
        let config: Value = read_json(&folder.join(ADAPTER_CONFIG))?;
        let mut settings = config.as_object().into_iter().flatten();
        if let Some((key, value)) = settings.find(|(key, value)| !is_plain_lora(key, value)) {
            return Err(refusal(folder, &format!("sets `{key}` to {:.60}", value.to_string())));
        }
        let whole = |key: &str| {
            let number =
                config[key].as_f64().filter(|n| n.fract() == 0.0 && (1.0..=4096.0).contains(n));
            let missing = || refusal(folder, &format!("has no usable `{key}`"));
            number.map(|n| n as u32).ok_or_else(missing)
        };
        Ok(Self { rank: whole("r")?, alpha: whole("lora_alpha")? })
    }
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
