//! Chooses what runs a model's layers.

use std::path::Path;

use anyhow::Result;
use arc_data::files::bad_input;
use arc_model::{ModelConfig, NewBackbone, Quantization};
use arc_settings::{Backend, Config, ModelSettings};

/// The model's config on its back end, before `model.quantization` and `model.yarn`, and why it is
/// on that one.
pub(crate) fn choose(
    Config { model, lora, .. }: &Config,
    folder: &Path,
    transformers: NewBackbone,
) -> Result<(ModelConfig, String)> {
    const ASKED: &str = "`model.backend` says so";
    let (is_native, reason) = match (model.backend, ModelConfig::why_not_native(folder)?) {
        (Backend::Native, _) => (true, ASKED.to_owned()),
        (Backend::Transformers, _) => (false, ASKED.to_owned()),
        (_, Some(cause)) => (false, format!("{cause} natively")),
        _ if model.shard == Some(true) => (false, "`model.shard` needs it".to_owned()),
        _ => (true, "it has this architecture".to_owned()),
    };
    if !is_native {
        refuse_native_settings(model, &reason)?;
        let shape = ModelConfig::for_transformers(folder, &lora.targets, transformers)?;
        return Ok((shape, reason));
    }
    let shape = ModelConfig::load(folder)?.with_targets(&lora.targets)?;
    if model.yarn.is_some() && shape.has_other_scaling() {
        let message =
            "`model.yarn` would replace the position scaling that the model was trained with";
        return Err(bad_input(message, "leave it out"));
    }
    Ok((shape, reason))
}

fn refuse_native_settings(model: &ModelSettings, reason: &str) -> Result<()> {
    let (key, hint) = match (model.quantization, model.yarn) {
        (Quantization::None, None) => return Ok(()),
        (_, None) => ("quantization", "leave it out; several GPUs can share the weights instead"),
        _ => ("yarn", "leave it out, and scale positions in a copy of the model's config.json"),
    };
    let message =
        format!("`model.{key}` needs the native back end, and transformers is used, as {reason}");
    Err(bad_input(message, hint))
}
