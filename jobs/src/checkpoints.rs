//! The adapters that users name, and the record of how each was made.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_files::{bad_input, write_json};
use arc_model::{ADAPTER_CONFIG, Adapter, Decoder};
use serde_json::{Map, Value, json};

use crate::job::Job;
use crate::run::{FORMAT_VERSION, read_versioned};

/// Lies beside peft's files, which ignore it.
pub(crate) const RECORD: &str = "arc_train.json";

/// The training stages, in their order.
pub(crate) const STAGES: [&str; 2] = ["sft", "rl"];

/// What users call a stage's checkpoint.
pub(crate) fn name_of(stage: &str, step: u64) -> String {
    format!("{stage}/step-{step:06}")
}

/// Whether this is one of the run's own checkpoints, and not a path.
pub(crate) fn is_name(checkpoint: &str) -> bool {
    match checkpoint.split_once("/step-") {
        Some((stage, step)) => STAGES.contains(&stage) && step.parse::<u64>().is_ok(),
        None => checkpoint == "base" || STAGES.contains(&checkpoint),
    }
}

/// The steps and folders of a stage's checkpoints, oldest first.
pub(crate) fn checkpoints(stage: &Path) -> Vec<(u64, PathBuf)> {
    let entries = fs::read_dir(stage.join("checkpoints")).into_iter().flatten().flatten();
    let numbered = |entry: fs::DirEntry| {
        Some((entry.file_name().to_str()?.strip_prefix("step-")?.parse().ok()?, entry.path()))
    };
    let mut found: Vec<_> = entries.filter_map(numbered).collect();
    found.sort();
    found
}

/// The stage and step that one of the run's own checkpoints stands for.
pub(crate) fn place_of<'a>(run: &Path, checkpoint: &'a str) -> Option<(&'a str, u64)> {
    match checkpoint.split_once("/step-") {
        _ if !is_name(checkpoint) => None,
        Some((stage, step)) => Some((stage, step.parse().ok()?)),
        None if checkpoint == "base" => Some((STAGES[0], 0)),
        None => Some((checkpoint, checkpoints(&run.join(checkpoint)).pop()?.0)),
    }
}

impl Job {
    /// The adapter folder that a name or a path stands for. `base` has none.
    pub(crate) fn find_adapter(&self, name: &str) -> Result<Option<PathBuf>> {
        let (folder, hint) = match name {
            "base" => return Ok(None),
            "sft" | "rl" => {
                (self.config.run.dir.join(name), format!("run `arc-train {name}` first"))
            }
            _ if is_name(name) => (
                self.config.run.dir.join(name.replace('/', "/checkpoints/")),
                "only the newest `run.keep_checkpoints` are kept".to_owned(),
            ),
            path => (
                path.into(),
                "name base, sft, rl, or an adapter's or checkpoint's folder".to_owned(),
            ),
        };
        let places = [folder.join("adapter"), folder.clone()];
        let found = places.into_iter().find(|place| place.join(ADAPTER_CONFIG).is_file());
        found
            .map(Some)
            .ok_or_else(|| bad_input(format!("{} holds no adapter", folder.display()), hint))
    }

    pub(crate) fn load_adapter(&self, folder: &Path, decoder: &Decoder) -> Result<Adapter> {
        self.adapter_record(folder)?;
        Adapter::load(folder, decoder)
    }

    /// How an adapter was made. Warns if that was under another harness or on another base.
    pub(crate) fn adapter_record(&self, folder: &Path) -> Result<Value> {
        let path = folder.join(RECORD);
        let record: Map<String, Value> =
            if path.exists() { read_versioned(&path)? } else { Map::new() };
        let record = Value::from(record);
        let recorded = Some(&record["harness"]).filter(|harness| !harness.is_null());
        if let Some(difference) =
            recorded.and_then(|harness| self.config.harness.difference(harness))
        {
            let folder = folder.display();
            self.progress.warn(format!("{folder} was trained under another harness: {difference}"));
        }
        for (key, here) in self.variation().as_object().into_iter().flatten() {
            if let Some(there) = record["base"].get(key).filter(|there| *there != here) {
                let folder = folder.display();
                self.progress
                    .warn(format!("`model.{key}` is {here}, and was {there} for {folder}"));
            }
        }
        Ok(record)
    }

    pub(crate) fn save_adapter(
        &self,
        adapter: &Adapter,
        harness: &Value,
        folder: &Path,
    ) -> Result<()> {
        adapter.save(folder, &self.model_name())?;
        write_json(
            &folder.join(RECORD),
            &json!({"format_version": FORMAT_VERSION, "harness": harness, "base": self.variation()}),
        )
    }

    /// How the config changes the model that it names.
    pub(crate) fn variation(&self) -> Value {
        json!({"quantization": self.config.model.quantization, "yarn": self.config.model.yarn})
    }
}
