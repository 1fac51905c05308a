//! The frozen model that a run's adapters are trained on: its files, its shape and its chat format.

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

/// Finds the configured model. The argument says whether its weights must be downloaded too.
pub type Fetch = Box<dyn Fn(bool) -> Result<ModelFolder> + Sync>;

/// The files of the frozen model. Its weights are fetched only when they are asked for.
pub struct BaseModel {
    pub settings: ModelSettings,
    pub folder: ModelFolder,
    pub shape: ModelConfig,
    pub format: ChatFormat,
    /// Why the model's back end was chosen, as a clause for a message.
    pub backend_reason: String,
    /// The model's context length without `model.yarn`.
    pub own_positions: usize,
    pub transformers: NewBackbone,
    fetch: Fetch,
}

impl BaseModel {
    /// The chat format is `model.chat_format`, or else `default_format`. Without either, it is
    /// detected from the model's chat template.
    pub fn open(
        config: &Config,
        default_format: Option<ChatFamily>,
        fetch: Fetch,
        transformers: NewBackbone,
    ) -> Result<Self> {
        let settings = config.model.clone();
        let with_weights = false;
        let folder = fetch(with_weights)?;

        let choice = backend::choose(config, &folder.path, transformers)?;
        let own_positions = choice.shape.positions();
        let shape = choice.shape.varied(settings.quantization, settings.yarn);

        let format = ChatFormat::open(&folder.path, settings.chat_format.or(default_format))?;
        let tokens = format.vocabulary_size();
        let embeddings = shape.vocabulary();
        if tokens > embeddings {
            let message =
                format!("{}: {tokens} tokens, but {embeddings} embeddings", folder.path.display());
            return Err(bad_input(message, "use the tokenizer.json that belongs to the model"));
        }

        Ok(Self {
            settings,
            folder,
            shape,
            format,
            backend_reason: choice.reason,
            own_positions,
            transformers,
            fetch,
        })
    }

    pub fn backend(&self) -> &'static str {
        self.shape.backend_name()
    }

    /// Writes the model's weights and `config.json` into `out`, with `adapter` merged in. Returns
    /// the share of the adapter's update that survives rounding.
    pub fn merge(&self, adapter: &Path, out: &Path) -> Result<f64> {
        let base = self.weights_folder()?;
        self.shape.merge_on_backend(&base, adapter, self.settings.dtype, out, self.transformers)
    }

    /// Downloads the weights if they are not here yet.
    pub fn weights_folder(&self) -> Result<PathBuf> {
        let with_weights = true;
        Ok((self.fetch)(with_weights)?.path)
    }

    /// The model's hub id, or the absolute path of a local model.
    pub fn name(&self) -> String {
        if self.folder.revision.is_none()
            && let Ok(path) = self.folder.path.canonicalize()
        {
            return path.display().to_string();
        }
        self.settings.name.clone()
    }

    /// How the config changes the model that it names.
    pub fn variation(&self) -> Value {
        // YaRN that the model's own `config.json` asks for is no change.
        let yarn = self.settings.yarn.and(self.shape.yarn());
        json!({"quantization": self.settings.quantization, "yarn": yarn})
    }

    /// A cheap value that changes when the model does: its commit on the hub, or a fingerprint of
    /// the sizes and modification times of its files.
    pub fn stamp(&self) -> Result<String> {
        if let Some(revision) = &self.folder.revision {
            return Ok(revision.clone());
        }
        self.fingerprint_files(|path| {
            let file =
                fs::metadata(path).with_context(|| format!("cannot read {}", path.display()))?;
            Ok(format!("{} {} {}", file.len(), file.mtime(), file.mtime_nsec()))
        })
    }

    /// A fingerprint of the files' contents, which a copy of the model shares. This reads all the
    /// weights.
    pub fn digest(&self) -> Result<String> {
        self.fingerprint_files(sha256_of)
    }

    /// A fingerprint of what `describe` says about the weights, the config and the tokenizer.
    fn fingerprint_files(
        &self,
        describe: impl Fn(&Path) -> Result<String> + Sync,
    ) -> Result<String> {
        let line_for = |entry: &fs::DirEntry| {
            let name = entry.file_name().to_string_lossy().into_owned();
            let defines_model =
                name.ends_with(".safetensors") || name == "config.json" || name == "tokenizer.json";
            defines_model.then(|| Ok(format!("{name} {}", describe(&entry.path())?)))
        };

        let entries = fs::read_dir(&self.folder.path)?.collect::<Result<Vec<_>, _>>()?;
        let mut lines = entries.par_iter().filter_map(line_for).collect::<Result<Vec<_>>>()?;
        lines.sort();
        Ok(Fingerprint::of(lines))
    }

    /// The model's shape and tokenizer, which must stay the same while a stage is trained. The
    /// manifest guards the weights.
    pub fn facts(&self) -> Result<Map<String, Value>> {
        let tokenizer = read_text(&self.folder.path.join("tokenizer.json"))?;
        let mut facts = json!(self.shape);
        facts["tokenizer"] = Fingerprint::of([tokenizer]).into();

        let entries = facts.as_object().into_iter().flatten();
        Ok(entries.map(|(key, value)| (format!("model's {key}"), value.clone())).collect())
    }
}
