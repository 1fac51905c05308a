//! Chooses the back end that runs a model's layers: the native one, or transformers.

use std::path::Path;

use anyhow::Result;
use arc_data::files::bad_input;
use arc_model::{ModelConfig, NewBackbone, Quantization};
use arc_settings::{Backend, Config, ModelSettings};

pub(crate) struct BackendChoice {
    /// The model's config on its back end, before `model.quantization` and `model.yarn` apply.
    pub(crate) shape: ModelConfig,
    /// Why this back end was chosen, as a clause for a message.
    pub(crate) reason: String,
}

pub(crate) fn choose(
    config: &Config,
    folder: &Path,
    transformers: NewBackbone,
) -> Result<BackendChoice> {
    const ASKED_FOR: &str = "`model.backend` says so";
    let model = &config.model;
    let targets = &config.lora.targets;

    let use_native = |reason: &str| -> Result<BackendChoice> {
        let shape = ModelConfig::load(folder)?.with_targets(targets)?;
        refuse_second_position_scaling(model, &shape)?;
        Ok(BackendChoice { shape, reason: reason.to_owned() })
    };
    let use_transformers = |reason: &str| -> Result<BackendChoice> {
        refuse_native_settings(model, reason)?;
        let shape = ModelConfig::for_transformers(folder, targets, transformers)?;
        Ok(BackendChoice { shape, reason: reason.to_owned() })
    };

    match (model.backend, ModelConfig::why_not_native(folder)?) {
        (Backend::Native, _) => use_native(ASKED_FOR),
        (Backend::Transformers, _) => use_transformers(ASKED_FOR),
        (_, Some(obstacle)) => use_transformers(&format!("{obstacle} natively")),
        _ if model.shard == Some(true) => use_transformers("`model.shard` needs it"),
        _ => use_native("it has this architecture"),
    }
}

fn refuse_second_position_scaling(model: &ModelSettings, shape: &ModelConfig) -> Result<()> {
    if model.yarn.is_some() && shape.has_other_scaling() {
        let message =
            "`model.yarn` would replace the position scaling that the model was trained with";
        return Err(bad_input(message, "leave it out"));
    }
    Ok(())
}

/// Refuses the settings that only the native back end implements.
fn refuse_native_settings(model: &ModelSettings, reason: &str) -> Result<()> {
    let refuse = |key: &str, hint: &str| {
        let message = format!(
            "`model.{key}` needs the native back end, and transformers is used, as {reason}"
        );
        Err(bad_input(message, hint))
    };

    if model.yarn.is_some() {
        refuse("yarn", "leave it out, and scale positions in a copy of the model's config.json")
    } else if model.quantization != Quantization::None {
        refuse("quantization", "leave it out; several GPUs can share the weights instead")
    } else {
        Ok(())
    }
}
