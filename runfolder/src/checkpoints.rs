//! A stage's checkpoints: writing them, finding an undamaged one, and choosing which to keep.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use arc_data::files::{
    bad_input, changed_files, copy_file, remove_folder, write_checksums, write_folder, write_json,
};
use arc_model::TensorFiles;
use arc_trainer::Trainer;

use crate::folder::RunFolder;
use crate::identity::Identity;
use crate::layout::{
    StepEntry, checkpoint_name, checkpoint_steps, checkpoints_in, read_unless_damaged,
};
use crate::ratings::Ratings;
use crate::state::{CheckpointState, STATE};

#[derive(Clone, Copy)]
pub(crate) struct Checkpoints<'a> {
    pub(crate) run: RunFolder<'a>,
    pub(crate) stage: &'static str,
}

impl Checkpoints<'_> {
    pub(crate) fn stage_folder(&self) -> PathBuf {
        self.run.dir().join(self.stage)
    }

    pub(crate) fn path(&self, step: u64) -> PathBuf {
        self.stage_folder().join(format!("checkpoints/step-{step:06}"))
    }

    pub(crate) fn steps(&self) -> Vec<u64> {
        checkpoint_steps(&self.stage_folder())
    }

    /// Writes a checkpoint. The stage's own steps are added to the recipe in `identity` here.
    pub(crate) fn save(
        &self,
        trainer: &Trainer,
        identity: &Identity,
        state: &CheckpointState,
    ) -> Result<()> {
        let step = state.position.step;
        let mut identity = identity.clone();
        identity.add_steps(self.run.dir(), self.stage, step);

        write_folder(&self.path(step), |checkpoint| {
            let adapter = checkpoint.join("adapter");
            trainer.adapter().save(&adapter, &self.run.model.name())?;
            identity.write(&adapter)?;
            write_checksums(&adapter)?;

            trainer.save_optimizer(checkpoint)?;
            write_json(&checkpoint.join(STATE), state)?;
            write_checksums(checkpoint)
        })
    }

    /// Copies the adapter of the checkpoint at `step` to the stage's `adapter` folder.
    pub(crate) fn publish(&self, step: u64) -> Result<()> {
        write_folder(&self.stage_folder().join("adapter"), |published| {
            for entry in fs::read_dir(self.path(step).join("adapter"))? {
                let entry = entry?;
                copy_file(&entry.path(), &published.join(entry.file_name()))?;
            }
            Ok(())
        })
    }

    /// The state of the checkpoint at `step`, or by default of the newest undamaged checkpoint.
    /// `None` means the stage's start: `step` is 0, or there are no checkpoints.
    pub(crate) fn load_state(&self, step: Option<u64>) -> Result<Option<CheckpointState>> {
        let candidates = match step {
            Some(0) => return Ok(None),
            Some(step) => self.checkpoints_at(step)?,
            None => checkpoints_in(&self.stage_folder()),
        };

        let mut faults = Vec::new();
        for checkpoint in candidates.iter().rev() {
            let state = read_unless_damaged(&checkpoint.path.join(STATE))?;
            match verify(&checkpoint.path).and(state) {
                Ok(state) => {
                    for fault in faults {
                        let warning = format!("a damaged checkpoint is passed over: {fault}");
                        self.run.progress.warn(warning);
                    }
                    return Ok(Some(state));
                }
                Err(fault) => faults.push(format!("{fault:#}")),
            }
        }

        let Some(newest_fault) = faults.first() else { return Ok(None) };
        let hint =
            format!("restore it, or delete {} to start again", self.stage_folder().display());
        Err(bad_input(format!("no checkpoint is whole: {newest_fault}"), hint))
    }

    /// The checkpoints whose name has `step`. It is an error if there is none.
    fn checkpoints_at(&self, step: u64) -> Result<Vec<StepEntry>> {
        let folder = self.stage_folder();
        let mut found = checkpoints_in(&folder);
        found.retain(|checkpoint| checkpoint.step == step);
        if found.is_empty() {
            let steps: Vec<String> = self.steps().iter().map(u64::to_string).collect();
            let message = format!("{} has no checkpoint of step {step}", folder.display());
            let hint = format!("it has those of steps [{}]", steps.join(", "));
            return Err(bad_input(message, hint));
        }
        Ok(found)
    }

    /// Deletes all but the newest `run.keep_checkpoints`, and those that may still be needed.
    pub(crate) fn prune(&self, ratings: &Ratings) -> Result<()> {
        let settings = &self.run.config.run;
        let fallbacks = self.fallback_steps(ratings);

        let newest_first = checkpoints_in(&self.stage_folder()).into_iter().rev();
        for StepEntry { step, path } in newest_first.skip(settings.keep_checkpoints) {
            let is_kept = ratings.awaits(step)
                || fallbacks.contains(&step)
                || settings.keep_every.is_some_and(|every| step % every == 0)
                || self.run.awaits_a_watcher(&checkpoint_name(self.stage, step));
            if !is_kept {
                remove_folder(&path)?;
            }
        }
        Ok(())
    }

    /// The checkpoints that a user or a rollback may return to: the best ones, the last healthy
    /// one, and the last one before a divergence.
    fn fallback_steps(&self, ratings: &Ratings) -> Vec<u64> {
        let steps = self.steps();
        let mut fallbacks = Vec::new();
        fallbacks.extend(ratings.best_and_healthy(&steps).into_iter().flatten());
        fallbacks.extend(ratings.best_held_out(&steps));
        fallbacks.extend(ratings.divergence().and_then(|rise| rise.last_sound(&steps)));
        fallbacks
    }
}

/// Fails if any of a checkpoint's files is damaged.
fn verify(checkpoint: &Path) -> Result<()> {
    for folder in [checkpoint, &checkpoint.join("adapter")] {
        if let Some(file) = changed_files(folder)?.first() {
            bail!("{} does not match its checksum", file.display());
        }
    }

    // Earlier releases wrote no checksums, but a truncated file of tensors fails to open.
    for name in ["optimizer.safetensors", "adapter/adapter_model.safetensors"] {
        TensorFiles::open(&checkpoint.join(name))?;
    }
    Ok(())
}
