//! An adapter's `arc_train.json`: the model, harness, settings and tasks that it was trained with.
//!
//! Earlier releases recorded less. For their adapters, the rest is recovered from the run folder.

use std::path::Path;

use anyhow::Result;
use arc_data::files::write_json;
use arc_data::puzzles::Catalog;
use arc_envs::{Preamble, TrainedOn};
use arc_masking::ChatFamily;
use arc_model::{Quantization, Yarn};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use toml::Table;

use crate::configs::{config_at_step, recorded_configs};
use crate::inputs;
use crate::layout::{
    ADAPTER_RECORD, FORMAT_VERSION, STAGES, START, TRAINED_ROWS, TRAINED_TASKS, adapter_weights,
    checkpoints_in, existing_adapter, read_versioned,
};
use crate::manifest::{MANIFEST, Manifest, ModelIdentity};
use crate::state::{CheckpointState, STATE};

/// The config's sections that go into a stage's recipe.
const SFT_RECIPE_SECTIONS: &[&str] = &["sft", "lora", "optimizer"];
const RL_RECIPE_SECTIONS: &[&str] = &["rl", "lora", "optimizer", "harness", "episode"];

/// How an adapter was trained. For another trainer's adapter, every field is empty.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Identity {
    /// Null if the adapter was trained on traces that record no harness.
    pub harness: Value,
    pub preambles: Vec<Preamble>,
    pub(crate) model: Option<ModelIdentity>,
    pub(crate) chat_format: Option<ChatFamily>,
    pub(crate) base: Option<Variation>,
    /// The config's `lora.targets`.
    pub(crate) targets: Option<Vec<String>>,
    /// The steps of the adapters that this one continues, followed by its own.
    pub(crate) recipe: Vec<Steps>,
    /// The tasks of this adapter, and of the adapters that it continues.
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
    /// The recipe's sections of the config, as TOML.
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

    /// The content of `arc_train.json`.
    pub fn to_json(&self) -> Value {
        let mut record = json!(self);
        record["format_version"] = FORMAT_VERSION.into();
        record
    }

    pub(crate) fn write(&self, adapter: &Path) -> Result<()> {
        write_json(&adapter.join(ADAPTER_RECORD), &self.to_json())
    }

    /// Adds a stage's steps up to `last_step` to the recipe.
    pub(crate) fn add_steps(&mut self, run: &Path, stage: &str, last_step: u64) {
        let sections = if stage == "rl" { RL_RECIPE_SECTIONS } else { SFT_RECIPE_SECTIONS };
        let records = recorded_configs(run, stage, last_step);
        for (index, record) in records.iter().enumerate() {
            let mut settings: Table = sections
                .iter()
                .filter_map(|&name| Some((name.to_owned(), record.config.get(name)?.clone())))
                .collect();
            hide_teacher_url(&mut settings);
            let next_record = records.get(index + 1);
            self.recipe.push(Steps {
                stage: stage.to_owned(),
                first: record.first_step,
                last: next_record.map_or(last_step, |next| next.first_step - 1),
                settings: settings.to_string(),
            });
        }
    }

    /// Fills in an earlier release's record from the run folder that holds the adapter, as far as
    /// that folder allows.
    fn complete_from_run(&mut self, adapter: &Path) -> Result<()> {
        let Some(StageOfRun { run, stage }) = enclosing_stage(adapter) else { return Ok(()) };
        let manifest: Manifest = read_versioned(&run.join(MANIFEST))?;
        self.chat_format = Some(manifest.chat_format());
        self.model = Some(manifest.model);

        let Some(state) = checkpoint_state_of(adapter, &run.join(stage)) else { return Ok(()) };
        let step = state.position.step;
        let Some(config) = config_at_step(run, stage, step) else { return Ok(()) };
        let config = json!(config);

        self.targets = Some(Vec::deserialize(&config["lora"]["targets"]).unwrap_or_default());
        if self.base.is_none() {
            let model = &config["model"];
            let quantization = Quantization::deserialize(&model["quantization"]);
            let yarn = if model["yarn"].is_object() { inputs::yarn(&state.inputs) } else { None };
            self.base = Some(Variation { quantization: quantization.unwrap_or_default(), yarn });
        }

        let start_from = config[stage]["start_from"].as_str().unwrap_or("base");
        self.inherit_from_start(run, stage, start_from)?;
        self.add_steps(run, stage, step);
        self.add_stored_tasks(&run.join(stage))
    }

    /// Takes over the recipe and the tasks of the adapter that a stage began with.
    fn inherit_from_start(&mut self, run: &Path, stage: &str, start_from: &str) -> Result<()> {
        let copy = run.join(stage).join(START);
        let start = if copy.exists() {
            Some(copy)
        } else if stage == "rl" && start_from.starts_with("sft") {
            existing_adapter(run, start_from)
        } else {
            None
        };

        if let Some(start) = start {
            let ancestor = Self::read(&start)?;
            self.recipe = ancestor.recipe;
            self.trained_on = ancestor.trained_on;
        } else if let Some(other) = enclosing_stage(Path::new(start_from)) {
            // The other run's adapter may have been replaced since, so only its tasks are taken.
            for other_stage in STAGES {
                self.add_stored_tasks(&other.run.join(other_stage))?;
            }
        }
        Ok(())
    }

    fn add_stored_tasks(&mut self, stage_folder: &Path) -> Result<()> {
        let puzzles_file = stage_folder.join(TRAINED_TASKS);
        if puzzles_file.metadata().is_ok_and(|file| file.len() > 0) {
            let puzzles = Catalog::default().problems(&puzzles_file.to_string_lossy())?;
            self.trained_on.add_puzzles(&puzzles);
        }

        let rows_file = stage_folder.join(TRAINED_ROWS);
        if rows_file.exists() {
            let row_keys: Vec<String> = read_versioned(&rows_file)?;
            self.trained_on.rows.extend(row_keys);
        }
        Ok(())
    }
}

/// A recipe is published with its adapter, so it must not name a private server.
fn hide_teacher_url(settings: &mut Table) {
    let distill = settings.get_mut("rl").and_then(|rl| rl.get_mut("distill"));
    if let Some(url) = distill.and_then(|distill| distill.get_mut("url")) {
        *url = "...".into();
    }
}

struct StageOfRun<'a> {
    run: &'a Path,
    stage: &'static str,
}

/// The stage whose folder holds `path`, if there is one.
fn enclosing_stage(path: &Path) -> Option<StageOfRun<'_>> {
    path.ancestors().find_map(|folder| {
        let stage = STAGES.into_iter().find(|stage| folder.ends_with(stage))?;
        let run = folder.parent()?;
        run.join(MANIFEST).is_file().then_some(StageOfRun { run, stage })
    })
}

/// The state of the checkpoint that holds `adapter`, or else of the stage's newest checkpoint with
/// the same weights.
fn checkpoint_state_of(adapter: &Path, stage_folder: &Path) -> Option<CheckpointState> {
    if let Ok(state) = read_versioned(&adapter.with_file_name(STATE)) {
        return Some(state);
    }

    let weights = adapter_weights(adapter);
    let checkpoint = checkpoints_in(stage_folder)
        .into_iter()
        .rfind(|checkpoint| adapter_weights(&checkpoint.path.join("adapter")) == weights)?;
    read_versioned(&checkpoint.path.join(STATE)).ok()
}
