//! The run folder's own files: the resolved config, the manifest, and the lock.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use arc_files::{Fingerprint, bad_input, read_text, write_file, write_json};
use arc_model::TensorFiles;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::checkpoints::STAGES;
use crate::job::Job;

/// The version of everything in a run folder.
pub(crate) const FORMAT_VERSION: u64 = 1;

/// Names the run that was last trained from this working directory.
const LATEST: &str = "runs/.latest";

#[derive(Serialize, Deserialize)]
struct Manifest {
    format_version: u64,
    model: ModelIdentity,
    /// The fingerprint of each stage's data.
    data: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
struct ModelIdentity {
    name: String,
    revision: Option<String>,
    parameters: u64,
    /// The fingerprint of its weights.
    weights: String,
}

/// The resolved config of the run that was last trained from this working directory.
pub fn latest_config() -> Result<PathBuf> {
    let folder = read_text(Path::new(LATEST)).map_err(|_| {
        bad_input(
            "no run has been trained from this directory",
            "name a config, or run `sft` first",
        )
    })?;
    Ok(Path::new(folder.trim_end_matches('\n')).join("config.toml"))
}

/// Reads one of the run folder's JSON files, unless a later release wrote it.
pub(crate) fn read_versioned<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let damaged = |error| bad_input(format!("{}: {error}", path.display()), "restore the file");
    let stored: Value = read_text(path)?.parse().map_err(damaged)?;
    if stored["format_version"].as_u64().is_some_and(|version| version > FORMAT_VERSION) {
        let message = format!("{} was written by a newer arc-train", path.display());
        return Err(bad_input(message, "upgrade arc-train"));
    }
    serde_json::from_value(stored).map_err(damaged)
}

/// The right to write something. It ends with the process, however that ends.
pub(crate) struct Lock(#[expect(dead_code, reason = "held, not read")] File);

impl Job {
    /// Takes the run folder's lock for `doing` something.
    pub(crate) fn lock(&self, doing: &str) -> Result<Lock> {
        let folder = &self.config.run.dir;
        self.try_lock(folder, doing)?.ok_or_else(|| {
            let message = format!("another process is {doing} in {}", folder.display());
            bad_input(message, "wait for it, or change `run.dir`")
        })
    }

    /// `None` if another process has the lock. The folder is made if it does not exist.
    pub(crate) fn try_lock(&self, folder: &Path, doing: &str) -> Result<Option<Lock>> {
        let file = fs::create_dir_all(folder)
            .and_then(|()| File::create(folder.join(format!(".{doing}.lock"))));
        let file = file.map_err(|error| {
            bad_input(format!("cannot write to {}: {error}", folder.display()), "change `run.dir`")
        })?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            // Some network filesystems have no locks.
            Err(TryLockError::Error(error)) => {
                self.progress.warn(format!("cannot lock the run: {error}"));
            }
            Ok(()) => {}
        }
        Ok(Some(Lock(file)))
    }

    /// Changes when the model does: its commit on the hub, or the sizes and times of its files.
    pub(crate) fn model_stamp(&self) -> Result<String> {
        if let Some(revision) = &self.model.revision {
            return Ok(revision.clone());
        }
        let mut stamps = Vec::new();
        for path in fs::read_dir(&self.model.path)?.flatten().map(|entry| entry.path()) {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            if name.ends_with(".safetensors") || name == "config.json" || name == "tokenizer.json" {
                let file = fs::metadata(&path)
                    .with_context(|| format!("cannot read {}", path.display()))?;
                stamps.push(format!(
                    "{name} {} {} {}",
                    file.len(),
                    file.mtime(),
                    file.mtime_nsec()
                ));
            }
        }
        stamps.sort();
        Ok(Fingerprint::of(stamps))
    }

    /// Refuses a model other than the one that the run's adapters were trained on.
    pub(crate) fn check_model(&self) -> Result<()> {
        self.manifest().map(drop)
    }

    /// What of the model, but for its weights, must stay the same while a stage is trained.
    pub(crate) fn model_inputs(&self) -> Result<Map<String, Value>> {
        let mut facts = json!(self.shape);
        facts["tokenizer"] =
            Fingerprint::of([read_text(&self.model.path.join("tokenizer.json"))?]).into();
        let facts = facts.as_object().into_iter().flatten();
        Ok(facts.map(|(key, value)| (format!("model's {key}"), value.clone())).collect())
    }

    /// Records that `stage` trains on data with this fingerprint, under this config.
    pub(crate) fn record_stage(&self, stage: &str, data: &str) -> Result<()> {
        let folder = &self.config.run.dir;
        let mut manifest = self.manifest()?;
        manifest.data.insert(stage.to_owned(), data.to_owned());
        write_json(&folder.join("manifest.json"), &manifest)?;
        let config = self.config.to_file()?.to_string();
        write_file(&folder.join("config.toml"), config)?;
        // Only a convenience, and the working directory may be read-only.
        let _ = write_file(Path::new(LATEST), format!("{}\n", folder.display()));
        Ok(())
    }

    fn manifest(&self) -> Result<Manifest> {
        let model = ModelIdentity {
            name: self.model_name(),
            revision: self.model.revision.clone(),
            parameters: self.shape.parameters(),
            weights: TensorFiles::of_model(&self.weights_folder()?)?.fingerprint()?,
        };
        let folder = &self.config.run.dir;
        let path = folder.join("manifest.json");
        let is_trained = STAGES.iter().any(|stage| folder.join(stage).join("checkpoints").exists());
        if !path.exists() || !is_trained {
            return Ok(Manifest { format_version: FORMAT_VERSION, model, data: BTreeMap::new() });
        }
        let manifest: Manifest = read_versioned(&path)?;
        let stored = &manifest.model;
        // The name may differ for a copy of the model, and the revision for an edited README.
        if stored.weights != model.weights {
            let message = format!("{} was trained on {stored}, not on {model}", folder.display());
            return Err(bad_input(message, "use that model, or change `run.dir`"));
        }
        Ok(manifest)
    }

    /// The hub id, or the folder as a path that also holds from another working directory.
    pub(crate) fn model_name(&self) -> String {
        match (&self.model.revision, self.model.path.canonicalize()) {
            (None, Ok(path)) => path.display().to_string(),
            _ => self.config.model.name.clone(),
        }
    }
}

impl std::fmt::Display for ModelIdentity {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let revision =
            self.revision.as_ref().map_or(String::new(), |commit| format!(" at {commit:.8}"));
        write!(
            f,
            "{}{revision} ({} parameters, weights {})",
            self.name, self.parameters, self.weights
        )
    }
}
