//! Moves what follows a step into a stage's `set-aside/`, so that going back deletes nothing.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use arc_data::files::copy_file;

use crate::checkpoints::Checkpoints;
use crate::layout::{METRICS, StepEntry, checkpoints_in, step_entries};
use crate::metrics::read_lines;

impl Checkpoints<'_> {
    /// Moves the checkpoints after `step`. Each one gets a copy of the present metrics.
    pub(crate) fn set_aside_after(&self, step: u64) -> Result<()> {
        let metrics = self.stage_folder().join(METRICS);
        let mut later_checkpoints = checkpoints_in(&self.stage_folder());
        later_checkpoints.retain(|checkpoint| checkpoint.step > step);

        for StepEntry { step: later_step, path } in later_checkpoints {
            let target = self.unused_set_aside_folder(&format!("step-{later_step:06}"))?;
            move_to(&path, &target)?;
            if metrics.exists() {
                copy_file(&metrics, &target.join(METRICS))?;
            }
            let note = format!("step {later_step} is set aside in {}", target.display());
            self.run.progress.note(note);
        }
        Ok(())
    }

    /// Moves the episodes, configs and evaluations of the steps after `step`, and copies the
    /// metrics.
    pub(crate) fn set_aside_records_after(&self, step: u64) -> Result<()> {
        let stage_folder = self.stage_folder();
        let eval_prefix = format!("{}-step-", self.stage);
        let mut later_records = step_entries(&stage_folder.join("episodes"), "step-", ".jsonl");
        later_records.extend(step_entries(&stage_folder.join("configs"), "from-step-", ".toml"));
        later_records.extend(step_entries(&self.run.dir().join("eval"), &eval_prefix, ""));
        later_records.retain(|record| record.step > step);

        let metrics = stage_folder.join(METRICS);
        let has_later_metrics =
            read_lines(&metrics)?.iter().any(|line| line["step"].as_u64() > Some(step));
        if later_records.is_empty() && !has_later_metrics {
            return Ok(());
        }

        let target = self.unused_set_aside_folder(&format!("after-step-{step:06}"))?;
        fs::create_dir_all(&target).with_context(|| format!("cannot make {}", target.display()))?;
        if has_later_metrics {
            copy_file(&metrics, &target.join(METRICS))?;
        }
        for StepEntry { path, .. } in later_records {
            // A record stays in a folder of the same name, such as `episodes`.
            let folder_name = path.parent().and_then(Path::file_name).unwrap_or_default();
            let name = path.file_name().unwrap_or_default();
            move_to(&path, &target.join(folder_name).join(name))?;
        }

        let note = format!("the records of later steps are set aside in {}", target.display());
        self.run.progress.note(note);
        Ok(())
    }

    /// The first of `set-aside/NAME-1`, `set-aside/NAME-2` and so on that does not exist.
    fn unused_set_aside_folder(&self, name: &str) -> Result<PathBuf> {
        (1..)
            .map(|number| self.stage_folder().join(format!("set-aside/{name}-{number}")))
            .find(|folder| !folder.exists())
            .context("no name is free")
    }
}

fn move_to(from: &Path, to: &Path) -> Result<()> {
    let failure = || format!("cannot move {}", from.display());
    if let Some(parent) = to.parent() {
        fs::create_dir_all(parent).with_context(failure)?;
    }
    fs::rename(from, to).with_context(failure)
}
