//! Which model a run's adapters belong to, and which data each stage trained on.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use arc_data::files::{bad_input, write_json};
use arc_masking::ChatFamily;
use arc_model::TensorFiles;
use serde::{Deserialize, Serialize};

use crate::folder::RunFolder;
use crate::layout::{FORMAT_VERSION, STAGES, read_versioned};

pub(crate) const MANIFEST: &str = "manifest.json";
const LEGACY_FORMAT: ChatFamily = ChatFamily::Qwen3;

#[derive(Serialize, Deserialize)]
pub(crate) struct Manifest {
    format_version: u64,
    pub(crate) model: ModelIdentity,
    /// Missing in a run from before there were several.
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
    /// Their fingerprint.
    pub(crate) weights: String,
}

impl Manifest {
    pub(crate) fn chat_format(&self) -> ChatFamily {
        self.chat_format.unwrap_or(LEGACY_FORMAT)
    }
}

/// A run that was trained before there were several chat formats keeps the one that it had.
pub fn legacy_chat_format(dir: &Path) -> Option<ChatFamily> {
    let manifest: Manifest = read_versioned(&dir.join(MANIFEST)).ok()?;
    (manifest.chat_format.is_none() && is_trained(dir)).then_some(LEGACY_FORMAT)
}

/// The chat format of the run in `dir`, once it has begun to train.
pub fn trained_chat_format(dir: &Path) -> Option<ChatFamily> {
    let manifest: Manifest = read_versioned(&dir.join(MANIFEST)).ok()?;
    Some(manifest.chat_format())
}

fn is_trained(dir: &Path) -> bool {
    STAGES.iter().any(|stage| dir.join(stage).join("checkpoints").exists())
}

impl RunFolder<'_> {
    /// Refuses a model other than the one that the run's adapters were trained on.
    pub fn check_model(&self) -> Result<()> {
        self.manifest().map(drop)
    }

    /// Records that `stage` trains on data with this fingerprint.
    pub(crate) fn record_stage(&self, stage: &str, data: &str) -> Result<()> {
        let folder = self.dir();
        let mut manifest = self.manifest()?;
        manifest.data.insert(stage.to_owned(), data.to_owned());
        write_json(&folder.join(MANIFEST), &manifest)
    }

    /// Of the config's model. It downloads the weights if they are not here yet.
    pub(crate) fn model_identity(&self) -> Result<ModelIdentity> {
        Ok(ModelIdentity {
            name: self.model.name(),
            revision: self.model.folder.revision.clone(),
            parameters: self.model.shape.parameters(),
            weights: TensorFiles::of_model(&self.model.weights_folder()?)?.fingerprint()?,
        })
    }

    fn manifest(&self) -> Result<Manifest> {
        let model = self.model_identity()?;
        let folder = self.dir();
        let path = folder.join(MANIFEST);
        if !path.exists() || !is_trained(folder) {
            let (chat_format, data) = (Some(self.model.format.family()), BTreeMap::new());
            return Ok(Manifest { format_version: FORMAT_VERSION, model, chat_format, data });
        }
        let manifest: Manifest = read_versioned(&path)?;
        let stored = &manifest.model;
        // The name may differ for a copy of the model, and the revision for an edited README.
        if stored.weights != model.weights {
            let message = format!("{} was trained on {stored}, not on {model}", folder.display());
            return Err(bad_input(message, "use that model, or change `run.dir`"));
        }
        let was = manifest.chat_format();
        let is = self.model.format.family();
        if was != is {
            let message =
                format!("{} was trained in the chat format {was}, not {is}", folder.display());
            let hint = format!("set `model.chat_format` to \"{was}\", or change `run.dir`");
            return Err(bad_input(message, hint));
        }
        Ok(manifest)
    }
}

impl std::fmt::Display for ModelIdentity {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let revision =
            self.revision.as_ref().map_or(String::new(), |commit| format!(" at {commit:.8}"));
        let Self { name, parameters, weights, .. } = self;
        write!(f, "{name}{revision} ({parameters} parameters, weights {weights})")
    }
}
