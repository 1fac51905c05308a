use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use arc_data::files::{Fingerprint, bad_input, read_text, sha256_of};
use arc_masking::{ChatFamily, ChatFormat};
use arc_model::{ModelConfig, NewBackbone};
use arc_settings::{Config, ModelSettings};
use rayon::prelude::*;
use serde_json::{Map, Value, json};

use crate::backend;

#[derive(Clone, Debug)]
pub struct ModelFolder {
    pub path: PathBuf,
    /// The model's commit on the hub, if it came from there.
    pub revision: Option<String>,
}

/// Finds the configured model, and downloads its weights too if the flag is set.
pub type Fetch = Box<dyn Fn(bool) -> Result<ModelFolder> + Sync>;

/// The files of the frozen model. Its weights are fetched only when they are asked for.
pub struct BaseModel {
    pub settings: ModelSettings,
    pub folder: ModelFolder,
    pub shape: ModelConfig,
    pub format: ChatFormat,
    /// Why it is on its back end.
    pub backend_reason: String,
    /// Without `model.yarn`.
    pub own_positions: usize,
    pub transformers: NewBackbone,
    fetch: Fetch,
}

impl BaseModel {
    /// `usual` is the chat format unless the config names one. Without either, the template decides.
    pub fn open(
        config: &Config,
        usual: Option<ChatFamily>,
        fetch: Fetch,
        transformers: NewBackbone,
    ) -> Result<Self> {
        let (settings, folder) = (config.model.clone(), fetch(false)?);
        let (shape, backend_reason) = backend::choose(config, &folder.path, transformers)?;
        let own_positions = shape.positions();
        let shape = shape.varied(settings.quantization, settings.yarn);
        let format = ChatFormat::open(&folder.path, settings.chat_format.or(usual))?;
        let (tokens, rows) = (format.vocabulary_size(), shape.vocabulary());
        if tokens > rows {
            let message =
                format!("{}: {tokens} tokens, but {rows} embeddings", folder.path.display());
            return Err(bad_input(message, "use the tokenizer.json that belongs to the model"));
        }
        Ok(Self {
            settings,
            folder,
            shape,
            format,
            backend_reason,
            own_positions,
            transformers,
            fetch,
        })
    }

    pub fn backend(&self) -> &'static str {
        if self.shape.is_native() { "native" } else { "transformers" }
    }

    /// Writes its weights and `config.json` into `out`, with the adapter in that folder added.
    /// Returns the share of the update that survives rounding.
    pub fn merge(&self, adapter: &Path, out: &Path) -> Result<f64> {
        let (Self { shape, transformers, .. }, dtype) = (self, self.settings.dtype);
        let base = self.weights_folder()?;
        match shape.is_foreign() {
            true => shape.merge_with_transformers((&base, adapter), dtype, out, *transformers),
            false => shape.merge(&base, adapter, dtype, out),
        }
    }

    /// Downloads the weights if they are not here yet.
    pub fn weights_folder(&self) -> Result<PathBuf> {
        Ok((self.fetch)(true)?.path)
    }

    /// The hub id, or the folder as a path that also holds from another working directory.
    pub fn name(&self) -> String {
        match (&self.folder.revision, self.folder.path.canonicalize()) {
            (None, Ok(path)) => path.display().to_string(),
            _ => self.settings.name.clone(),
        }
    }

    /// How the config changes the model that it names.
    pub fn variation(&self) -> Value {
        json!({"quantization": self.settings.quantization, "yarn": self.settings.yarn.and(self.shape.yarn())})
    }

    /// Changes when the model does: its commit on the hub, or the sizes and times of its files.
    pub fn stamp(&self) -> Result<String> {
        if let Some(revision) = &self.folder.revision {
            return Ok(revision.clone());
        }
        self.over_files(|path| {
            let file =
                fs::metadata(path).with_context(|| format!("cannot read {}", path.display()))?;
            Ok(format!("{} {} {}", file.len(), file.mtime(), file.mtime_nsec()))
        })
    }

    /// The same wherever its folder lies. It reads all the weights.
    pub fn digest(&self) -> Result<String> {
        self.over_files(sha256_of)
    }

    fn over_files(&self, describe: impl Fn(&Path) -> Result<String> + Sync) -> Result<String> {
        let entries = fs::read_dir(&self.folder.path)?.collect::<Result<Vec<_>, _>>()?;
        let line = |entry: &fs::DirEntry| {
            let name = entry.file_name().to_string_lossy().into_owned();
            let counts =
                name.ends_with(".safetensors") || name == "config.json" || name == "tokenizer.json";
            counts.then(|| Ok(format!("{name} {}", describe(&entry.path())?)))
        };
        let mut lines = entries.par_iter().filter_map(line).collect::<Result<Vec<_>>>()?;
        lines.sort();
        Ok(Fingerprint::of(lines))
    }

    /// What of the model, but for its weights, must stay the same while a stage is trained.
    pub fn facts(&self) -> Result<Map<String, Value>> {
        let mut facts = json!(self.shape);
        facts["tokenizer"] =
            Fingerprint::of([read_text(&self.folder.path.join("tokenizer.json"))?]).into();
        let facts = facts.as_object().into_iter().flatten();
        Ok(facts.map(|(key, value)| (format!("model's {key}"), value.clone())).collect())
    }
}
