//! A run's `manifest.json`: which model its adapters belong to, and which data each stage trained
//! on.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use anyhow::Result;
use arc_data::files::{bad_input, write_json};
use arc_masking::ChatFamily;
use arc_model::TensorFiles;
use serde::{Deserialize, Serialize};

use crate::folder::RunFolder;
use crate::layout::{FORMAT_VERSION, STAGES, read_versioned};

pub(crate) const MANIFEST: &str = "manifest.json";
/// The chat format of the releases that had only one.
const LEGACY_FORMAT: ChatFamily = ChatFamily::Qwen3;

#[derive(Serialize, Deserialize)]
pub(crate) struct Manifest {
    format_version: u64,
    pub(crate) model: ModelIdentity,
    /// Missing in a run from before there were several chat formats.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    chat_format: Option<ChatFamily>,
    /// The fingerprint of each stage's data.
    data: BTreeMap<String, String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ModelIdentity {
    pub(crate) name: String,
    pub(crate) revision: Option<String>,
    parameters: u64,
    /// The fingerprint of the weights.
    pub(crate) weights: String,
}

impl Manifest {
    pub(crate) fn chat_format(&self) -> ChatFamily {
        self.chat_format.unwrap_or(LEGACY_FORMAT)
    }
}

/// The chat format that a run must keep, if it was trained before there were several.
pub fn legacy_chat_format(dir: &Path) -> Option<ChatFamily> {
    let manifest: Manifest = read_versioned(&dir.join(MANIFEST)).ok()?;
    (manifest.chat_format.is_none() && has_checkpoints(dir)).then_some(LEGACY_FORMAT)
}

/// The chat format of the run in `dir`, once it has begun to train.
pub fn trained_chat_format(dir: &Path) -> Option<ChatFamily> {
    let manifest: Manifest = read_versioned(&dir.join(MANIFEST)).ok()?;
    Some(manifest.chat_format())
}

fn has_checkpoints(dir: &Path) -> bool {
    STAGES.iter().any(|stage| dir.join(stage).join("checkpoints").exists())
}

impl RunFolder<'_> {
    /// Refuses a model other than the one that the run's adapters were trained on.
    pub fn check_model(&self) -> Result<()> {
        self.checked_manifest()?;
        Ok(())
    }

    /// Records that `stage` trains on the data with this fingerprint.
    pub(crate) fn record_stage(&self, stage: &str, data_fingerprint: &str) -> Result<()> {
        let mut manifest = self.checked_manifest()?;
        manifest.data.insert(stage.to_owned(), data_fingerprint.to_owned());
        write_json(&self.dir().join(MANIFEST), &manifest)
    }

    /// Identifies the config's model. This downloads the weights if they are not here yet.
    pub(crate) fn model_identity(&self) -> Result<ModelIdentity> {
        let weight_files = TensorFiles::of_model(&self.model.weights_folder()?)?;
        Ok(ModelIdentity {
            name: self.model.name(),
            revision: self.model.folder.revision.clone(),
            parameters: self.model.shape.parameters(),
            weights: weight_files.fingerprint()?,
        })
    }

    /// The stored manifest, after checking it against the config's model. A run without checkpoints
    /// is not tied to a model yet, and gets a new manifest.
    fn checked_manifest(&self) -> Result<Manifest> {
        let model = self.model_identity()?;
        let format = self.model.format.family();
        let folder = self.dir();
        let path = folder.join(MANIFEST);
        if !path.exists() || !has_checkpoints(folder) {
            return Ok(Manifest {
                format_version: FORMAT_VERSION,
                model,
                chat_format: Some(format),
                data: BTreeMap::new(),
            });
        }

        let manifest: Manifest = read_versioned(&path)?;
        let stored = &manifest.model;
        // Only the weights count. A copy of the model has another name, and an edit of its README
        // gives it another revision.
        if stored.weights != model.weights {
            let message = format!("{} was trained on {stored}, not on {model}", folder.display());
            return Err(bad_input(message, "use that model, or change `run.dir`"));
        }

        let trained = manifest.chat_format();
        if trained != format {
            let message = format!(
                "{} was trained in the chat format {trained}, not {format}",
                folder.display()
            );
            let hint = format!("set `model.chat_format` to \"{trained}\", or change `run.dir`");
            return Err(bad_input(message, hint));
        }
        Ok(manifest)
    }
}

impl fmt::Display for ModelIdentity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let revision =
            self.revision.as_ref().map_or(String::new(), |commit| format!(" at {commit:.8}"));
        let Self { name, parameters, weights, .. } = self;
        write!(f, "{name}{revision} ({parameters} parameters, weights {weights})")
    }
}
