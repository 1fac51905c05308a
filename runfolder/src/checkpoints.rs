//! A stage's checkpoints: writing them, finding one that is whole, and choosing which to keep.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use arc_data::files::{
    bad_input, changed_files, copy_file, remove_folder, write_checksums, write_folder, write_json,
};
use arc_model::TensorFiles;
use arc_settings::RunSettings;
use arc_trainer::Trainer;

use crate::folder::RunFolder;
use crate::identity::Identity;
use crate::layout::{checkpoints, name_of, read_unless_damaged};
use crate::ratings::Ratings;
use crate::state::{STATE, State};

#[derive(Clone, Copy)]
pub(crate) struct Checkpoints<'a> {
    pub(crate) run: RunFolder<'a>,
    pub(crate) stage: &'static str,
}

impl Checkpoints<'_> {
    pub(crate) fn path(&self, step: u64) -> PathBuf {
        self.folder().join(format!("checkpoints/step-{step:06}"))
    }

    /// `identity` lacks only the stage's own steps.
    pub(crate) fn save(&self, trainer: &Trainer, identity: &Identity, state: &State) -> Result<()> {
        let mut identity = identity.clone();
        identity.add_steps(self.run.dir(), self.stage, state.position.step);
        write_folder(&self.path(state.position.step), |folder| {
            let adapter = &folder.join("adapter");
            trainer.adapter().save(adapter, &self.run.model.name())?;
            identity.write(adapter)?;
            write_checksums(adapter)?;
            trainer.save_optimizer(folder)?;
            write_json(&folder.join(STATE), state)?;
            write_checksums(folder)
        })
    }

    /// Makes that checkpoint's adapter the stage's.
    pub(crate) fn publish(&self, step: u64) -> Result<()> {
        write_folder(&self.folder().join("adapter"), |folder| {
            fs::read_dir(self.path(step).join("adapter"))?.try_for_each(|entry| {
                let entry = entry?;
                copy_file(&entry.path(), &folder.join(entry.file_name()))
            })
        })
    }

    /// The state of the newest that is whole, or of the one that is `named`. Step 0 has none.
    pub(crate) fn find(&self, named: Option<u64>) -> Result<Option<State>> {
        if named == Some(0) {
            return Ok(None);
        }
        let mut all = checkpoints(&self.folder());
        if let Some(step) = named {
            let steps: Vec<String> = all.iter().map(|(step, _)| step.to_string()).collect();
            all.retain(|(own, _)| *own == step);
            if all.is_empty() {
                let message =
                    format!("{} has no checkpoint of step {step}", self.folder().display());
                return Err(bad_input(
                    message,
                    format!("it has those of steps [{}]", steps.join(", ")),
                ));
            }
        }
        let mut faults = Vec::new();
        for (_, path) in all.iter().rev() {
            let state = read_unless_damaged(&path.join(STATE))?;
            match verify(path).and(state) {
                Ok(state) => {
                    for fault in faults {
                        self.run
                            .progress
                            .warn(format!("a damaged checkpoint is passed over: {fault}"));
                    }
                    return Ok(Some(state));
                }
                Err(fault) => faults.push(format!("{fault:#}")),
            }
        }
        let Some(fault) = faults.first() else { return Ok(None) };
        let hint = format!("restore it, or delete {} to start again", self.folder().display());
        Err(bad_input(format!("no checkpoint is whole: {fault}"), hint))
    }

    pub(crate) fn steps(&self) -> Vec<u64> {
        checkpoints(&self.folder()).into_iter().map(|(step, _)| step).collect()
    }

    pub(crate) fn prune(&self, ratings: &Ratings) -> Result<()> {
        let (steps, RunSettings { keep_checkpoints, keep_every, .. }) =
            (self.steps(), &self.run.config.run);
        let best = ratings.best_and_healthy(&steps).into_iter().flatten();
        let sound = ratings.divergence().and_then(|found| found.last_sound(&steps));
        let protected: Vec<u64> = best.chain(ratings.best_held_out(&steps)).chain(sound).collect();
        for (step, old) in checkpoints(&self.folder()).iter().rev().skip(*keep_checkpoints) {
            let is_kept = ratings.awaits(*step)
                || protected.contains(step)
                || keep_every.is_some_and(|every| step % every == 0);
            if !is_kept && !self.run.awaits_a_watcher(&name_of(self.stage, *step)) {
                remove_folder(old)?;
            }
        }
        Ok(())
    }

    pub(crate) fn folder(&self) -> PathBuf {
        self.run.dir().join(self.stage)
    }
}

fn verify(checkpoint: &Path) -> Result<()> {
    for folder in [checkpoint, &checkpoint.join("adapter")] {
        if let Some(file) = changed_files(folder)?.first() {
            bail!("{} does not match its checksum", file.display());
        }
    }
    // Format 1 has no checksums, but a file that is cut short shows.
    let tensors = ["optimizer.safetensors", "adapter/adapter_model.safetensors"];
    tensors.iter().try_for_each(|name| TensorFiles::open(&checkpoint.join(name)).map(drop))
}
