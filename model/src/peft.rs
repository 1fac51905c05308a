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

/// Options of peft that change what the same matrices compute.
const VARIANTS: [&str; 6] = [
    "use_dora",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "layer_replication",
    "alora_invocation_tokens",
];

impl Adapter {
    /// Writes the adapter into `folder`. `base` is the hub id or folder of its model.
    pub fn save(&self, folder: &Path, base: &str) -> Result<()> {
        let projections = self.config.projections();
        let names = projections.iter().flat_map(|(_, parts)| parts);
        let targets: Vec<&str> = names.filter_map(|(name, _)| name.rsplit('.').next()).collect();
        let config = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base,
            "r": self.settings.rank,
            "lora_alpha": self.settings.alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": targets,
        });
        write_json(&folder.join(ADAPTER_CONFIG), &config)?;
        save_tensors(&folder.join(ADAPTER_WEIGHTS), &self.matrices(self.values()))
    }

    /// Reads a plain LoRA adapter on all linear layers. Anything else is refused, since an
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
            files.read_into(&name, &mut matrix)?;
            unused.remove(&name);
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
        let is_off = |value: &Value| value.is_null() || *value == false || *value == json!({});
        if let Some(variant) = VARIANTS.into_iter().find(|key| !is_off(&config[key])) {
            return Err(refusal(folder, &format!("sets `{variant}`")));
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

fn refusal(folder: &Path, cause: &str) -> anyhow::Error {
    let message = format!("the adapter in {} {cause}", folder.display());
    bad_input(message, "arc-train reads plain LoRA on every linear layer of the blocks")
}
