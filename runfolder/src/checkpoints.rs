//! A stage's checkpoints: writing them, finding one that is whole, and choosing which to keep.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use arc_files::{
    bad_input, changed_files, copy_file, remove_folder, write_checksums, write_folder, write_json,
};
use arc_model::TensorFiles;
use arc_trainer::Trainer;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::adapters::Training;
use crate::folder::RunFolder;
use crate::layout::{checkpoints, name_of, read_unless_damaged};

const STATE: &str = "state.json";

/// How far a stage has come. With the seed, this decides all that it draws next, so there is no
/// other random state.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TrainerState {
    /// The last step that is done.
    pub step: u64,
    /// What RL knows of each task.
    pub curriculum: Map<String, Value>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct State {
    pub(crate) format_version: u64,
    pub(crate) position: TrainerState,
    /// See [`crate::inputs`].
    pub(crate) inputs: Map<String, Value>,
}

/// The mean reward of the episodes that the adapter of each step has played.
pub(crate) type Rewards = BTreeMap<u64, f64>;

#[derive(Clone, Copy)]
pub(crate) struct Checkpoints<'a> {
    pub(crate) run: RunFolder<'a>,
    pub(crate) stage: &'static str,
}

impl Checkpoints<'_> {
    pub(crate) fn path(&self, step: u64) -> PathBuf {
        self.folder().join(format!("checkpoints/step-{step:06}"))
    }

    pub(crate) fn save(&self, trainer: &Trainer, training: &Training, state: &State) -> Result<()> {
        write_folder(&self.path(state.position.step), |folder| {
            self.run.save_adapter(trainer.adapter(), training, &folder.join("adapter"))?;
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

    /// The state of the newest that is whole, or of the one that is `named`.
    pub(crate) fn find(&self, named: Option<u64>) -> Result<Option<State>> {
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

    /// Moves those after `step` to `set-aside/`, each with the metrics as they were.
    pub(crate) fn set_aside_after(&self, step: u64) -> Result<()> {
        let (aside, metrics) =
            (self.folder().join("set-aside"), self.folder().join("metrics.jsonl"));
        for (later, path) in checkpoints(&self.folder()).into_iter().filter(|(own, _)| *own > step)
        {
            let names = (1..).map(|copy| aside.join(format!("step-{later:06}-{copy}")));
            let place = names.into_iter().find(|name| !name.exists()).context("no name is free")?;
            fs::create_dir_all(&aside)
                .and_then(|()| fs::rename(&path, &place))
                .with_context(|| format!("cannot move {}", path.display()))?;
            if metrics.exists() {
                copy_file(&metrics, &place.join("metrics.jsonl"))?;
            }
            self.run.progress.note(format!("step {later} is set aside in {}", place.display()));
        }
        Ok(())
    }

    /// The one with the highest reward, and the last that is at least halfway up to that from 0, or
    /// from the lowest reward if that is negative.
    pub(crate) fn best_and_healthy(&self, rewards: &Rewards) -> Option<[u64; 2]> {
        let all = checkpoints(&self.folder());
        let rated = || all.iter().filter_map(|(step, _)| Some((*step, *rewards.get(step)?)));
        let floor = rewards.values().copied().fold(0.0, f64::min);
        let (best, most) =
            rated().max_by(|a, b| a.1.total_cmp(&b.1)).filter(|(_, most)| *most > floor)?;
        Some([best, rated().rfind(|(_, reward)| *reward >= floor.midpoint(most))?.0])
    }

    pub(crate) fn prune(&self, rewards: &Rewards) -> Result<()> {
        let protected = self.best_and_healthy(rewards);
        for (step, old) in
            checkpoints(&self.folder()).iter().rev().skip(self.run.config.run.keep_checkpoints)
        {
            // Servers that sample ahead play a checkpoint some steps after it is written.
            let is_unrated = rewards.last_key_value().is_some_and(|(last, _)| step > last);
            let is_protected = is_unrated || protected.is_some_and(|steps| steps.contains(step));
            if !is_protected && !self.run.awaits_a_watcher(&name_of(self.stage, *step)) {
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
