//! Keeps a copy of the adapter that a stage began with. The original may change: for example, more
//! SFT replaces the adapter that RL started from.

use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_data::files::{copy_file, write_checksums, write_folder};
use arc_model::{ADAPTER_CONFIG, ADAPTER_WEIGHTS};

use crate::configs::config_at_step;
use crate::folder::RunFolder;
use crate::identity::Identity;
use crate::layout::{START, adapter_weights, existing_adapter};

impl RunFolder<'_> {
    /// The copy of the adapter that a stage began with, if the stage's `start_from` is unchanged
    /// but now stands for other weights, or for none.
    pub fn outdated_start(&self, stage: &str) -> Option<PathBuf> {
        let name = self.original_start_from(stage)?;
        if name != self.config.start_of(stage) {
            return None;
        }

        let copy = self.dir().join(stage).join(START);
        let copied_weights = adapter_weights(&copy)?;
        let present_weights =
            existing_adapter(self.dir(), &name).and_then(|adapter| adapter_weights(&adapter));
        (present_weights != Some(copied_weights)).then_some(copy)
    }

    /// Copies `adapter` into the stage's folder.
    pub(crate) fn keep_start(&self, stage: &str, adapter: &Path) -> Result<()> {
        let identity = Identity::read(adapter)?;
        write_folder(&self.dir().join(stage).join(START), |copy| {
            for file in [ADAPTER_CONFIG, ADAPTER_WEIGHTS] {
                copy_file(&adapter.join(file), &copy.join(file))?;
            }
            // If the adapter has no record, the copy gets none either. A record without a model
            // would be completed from this run, as if the adapter had been trained here.
            if identity.model.is_some() {
                identity.write(copy)?;
            }
            write_checksums(copy)
        })
    }

    /// Makes the copy for a stage that lacks one, because an earlier release began the stage.
    pub(crate) fn keep_missing_start(&self, stage: &str) -> Result<()> {
        if self.dir().join(stage).join(START).exists() {
            return Ok(());
        }
        let Some(name) = self.original_start_from(stage) else { return Ok(()) };
        let Some(adapter) = existing_adapter(self.dir(), &name) else { return Ok(()) };
        self.keep_start(stage, &adapter)
    }

    /// The stage's `start_from` at its first step. `None` for a stage without checkpoints.
    fn original_start_from(&self, stage: &str) -> Option<String> {
        if !self.has_begun(stage) {
            return None;
        }
        let config = config_at_step(self.dir(), stage, 1)?;
        Some(config.get(stage)?.get("start_from")?.as_str()?.to_owned())
    }
}
