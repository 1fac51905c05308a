//! The adapters that users name, and the record of how each was made.

use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_files::{bad_input, write_json};
use arc_model::{Adapter, Decoder};
use serde_json::{Value, json};

use crate::job::Job;
use crate::run::{FORMAT_VERSION, read_versioned};

/// Lies beside peft's files, which ignore it.
const RECORD: &str = "arc_train.json";

impl Job {
    /// The adapter folder that `base`, `sft`, `rl` or a path stands for. `base` has none.
    pub(crate) fn find_adapter(&self, name: &str) -> Result<Option<PathBuf>> {
        let (folder, hint) = match name {
            "base" => return Ok(None),
            "sft" | "rl" => {
                (self.config.run.dir.join(name), format!("run `arc-train {name}` first"))
            }
            path => (
                path.into(),
                "name base, sft, rl, or an adapter's or checkpoint's folder".to_owned(),
            ),
        };
        let places = [folder.join("adapter"), folder.clone()];
        let found = places.into_iter().find(|place| place.join("adapter_config.json").is_file());
        found
            .map(Some)
            .ok_or_else(|| bad_input(format!("{} holds no adapter", folder.display()), hint))
    }

    /// Loads an adapter, and warns if it was trained under another harness than the config's.
    pub(crate) fn load_adapter(&self, folder: &Path, decoder: &Decoder) -> Result<Adapter> {
        let path = folder.join(RECORD);
        let record: Value = if path.exists() { read_versioned(&path)? } else { Value::Null };
        let recorded = Some(&record["harness"]).filter(|harness| !harness.is_null());
        if let Some(difference) =
            recorded.and_then(|harness| self.config.harness.difference(harness))
        {
            let folder = folder.display();
            self.progress.warn(format!("{folder} was trained under another harness: {difference}"));
        }
        Adapter::load(folder, decoder)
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
            &json!({"format_version": FORMAT_VERSION, "harness": harness}),
        )
    }
}
