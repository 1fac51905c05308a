//! What an adapter needs to mean the same again: its `arc_train.json`.
//!
//! The adapters of earlier releases record less. They get the rest from their run folder.

use std::fs;
use std::path::Path;

use anyhow::Result;
use arc_data::files::write_json;
use arc_data::puzzles::Catalog;
use arc_envs::Preamble;
use arc_envs::TrainedOn;
use arc_masking::ChatFamily;
use arc_model::{ADAPTER_WEIGHTS, Quantization, Yarn};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use toml::Table;

use crate::configs::recorded;
use crate::inputs;
use crate::layout::{
    ADAPTER_RECORD, FORMAT_VERSION, STAGES, START, TRAINED_ROWS, TRAINED_TASKS, adapter_named,
    checkpoints, read_versioned,
};
use crate::manifest::{MANIFEST, Manifest, ModelIdentity};
use crate::state::{STATE, State};

/// The sections of a recipe, beside the stage's own. None of them holds a URL or a key.
const OF_SFT: [&str; 2] = ["lora", "optimizer"];
const OF_RL: [&str; 4] = ["lora", "optimizer", "harness", "episode"];

/// Another trainer's adapter has none of these.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Identity {
    /// Null for traces that record none.
    pub harness: Value,
    pub preambles: Vec<Preamble>,
    pub(crate) model: Option<ModelIdentity>,
    pub(crate) chat_format: Option<ChatFamily>,
    pub(crate) base: Option<Variation>,
    /// `lora.targets`
    pub(crate) targets: Option<Vec<String>>,
    /// Its ancestors' steps, and then its own.
    pub(crate) recipe: Vec<Steps>,
    /// Also what its ancestors were trained on.
    pub trained_on: TrainedOn,
}

/// How the config changed the model that it named.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Variation {
    pub(crate) quantization: Quantization,
    pub(crate) yarn: Option<Yarn>,
}

/// Steps of one stage that were taken under the same settings.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Steps {
    pub(crate) stage: String,
    pub(crate) first: u64,
    pub(crate) last: u64,
    /// As TOML.
    pub(crate) settings: String,
}

impl Identity {
    pub fn read(adapter: &Path) -> Result<Self> {
        let path = adapter.join(ADAPTER_RECORD);
        if !path.exists() {
            return Ok(Self::default());
        }
        let mut identity: Self = read_versioned(&path)?;
        if identity.model.is_none() {
            identity.complete_from_run(&adapter.canonicalize()?)?;
        }
        Ok(identity)
    }

    /// The content of its file.
    pub fn to_json(&self) -> Value {
        let mut record = json!(self);
        record["format_version"] = FORMAT_VERSION.into();
        record
    }

    pub(crate) fn write(&self, adapter: &Path) -> Result<()> {
        write_json(&adapter.join(ADAPTER_RECORD), &self.to_json())
    }

    /// Adds a stage's steps up to `last` to the recipe.
    pub(crate) fn add_steps(&mut self, run: &Path, stage: &str, last: u64) {
        let configs = recorded(run, stage, last);
        let shared = if stage == "rl" { &OF_RL[..] } else { &OF_SFT };
        for (index, (first, config)) in configs.iter().enumerate() {
            let sections = [stage].into_iter().chain(shared.iter().copied());
            let settings: Table = sections
                .filter_map(|key| Some((key.to_owned(), config.get(key)?.clone())))
                .collect();
            self.recipe.push(Steps {
                stage: stage.to_owned(),
                first: *first,
                last: configs.get(index + 1).map_or(last, |(next, _)| next - 1),
                settings: settings.to_string(),
            });
        }
    }

    fn complete_from_run(&mut self, adapter: &Path) -> Result<()> {
        let Some((run, stage)) = adapter.ancestors().find_map(as_stage) else { return Ok(()) };
        let manifest: Manifest = read_versioned(&run.join(MANIFEST))?;
        self.chat_format = Some(manifest.chat_format());
        self.model = Some(manifest.model);
        let Some(state) = state_of(adapter, &run.join(stage)) else { return Ok(()) };
        let Some((_, config)) = recorded(run, stage, state.position.step).pop() else {
            return Ok(());
        };
        let config = json!(config);
        self.targets = Some(Vec::deserialize(&config["lora"]["targets"]).unwrap_or_default());
        self.base.get_or_insert_with(|| Variation {
            quantization: Quantization::deserialize(&config["model"]["quantization"])
                .unwrap_or_default(),
            yarn: inputs::yarn(&state.inputs).filter(|_| config["model"]["yarn"].is_object()),
        });

        let kept = Some(run.join(stage).join(START)).filter(|folder| folder.exists());
        let name = config[stage]["start_from"].as_str().unwrap_or("base");
        let own_sft = adapter_named(run, name).filter(|_| stage == "rl" && name.starts_with("sft"));
        if let Some(start) = kept.or(own_sft) {
            let start = Self::read(&start)?;
            self.recipe = start.recipe;
            self.trained_on = start.trained_on;
        } else if let Some((other, _)) = Path::new(name).ancestors().find_map(as_stage) {
            // That run's adapter may have been replaced since, so only its tasks are taken.
            STAGES.iter().try_for_each(|stage| self.add_stored_tasks(&other.join(stage)))?;
        }
        self.add_steps(run, stage, state.position.step);
        self.add_stored_tasks(&run.join(stage))
    }

    fn add_stored_tasks(&mut self, stage: &Path) -> Result<()> {
        let puzzles = stage.join(TRAINED_TASKS);
        if puzzles.metadata().is_ok_and(|file| file.len() > 0) {
            self.trained_on.add_puzzles(&Catalog::default().problems(&puzzles.to_string_lossy())?);
        }
        let rows = stage.join(TRAINED_ROWS);
        if rows.exists() {
            self.trained_on.rows.extend(read_versioned::<Vec<String>>(&rows)?);
        }
        Ok(())
    }
}

/// The run and the stage, if this is a stage's folder.
fn as_stage(folder: &Path) -> Option<(&Path, &'static str)> {
    let stage = STAGES.into_iter().find(|stage| folder.ends_with(stage))?;
    let run = folder.parent()?;
    run.join(MANIFEST).is_file().then_some((run, stage))
}

/// That of the checkpoint which holds the adapter, or of the newest that has the same weights.
fn state_of(adapter: &Path, stage: &Path) -> Option<State> {
    if let Ok(state) = read_versioned(&adapter.with_file_name(STATE)) {
        return Some(state);
    }
    let weights = |folder: &Path| fs::read(folder.join(ADAPTER_WEIGHTS)).ok();
    let own = weights(adapter);
    let (_, checkpoint) =
        checkpoints(stage).into_iter().rfind(|(_, path)| weights(&path.join("adapter")) == own)?;
    read_versioned(&checkpoint.join(STATE)).ok()
}
