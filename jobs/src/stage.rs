//! The folder of a training stage: its metrics, its checkpoints, and its last adapter.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_files::{
    JsonLog, bad_input, read_text, remove_folder, write_file, write_folder, write_json,
};
use arc_model::{Adapter, Decoder};
use arc_puzzles::{Challenge, write_tasks};
use arc_trainer::Trainer;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::checkpoints::{checkpoints, name_of};
use crate::eval::awaits_a_watcher;
use crate::job::Job;
use crate::leaks::TRAINED_TASKS;
use crate::run::{FORMAT_VERSION, Lock, read_versioned};

/// How far a stage has come. With the seed, this decides all that it draws next.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Position {
    pub(crate) step: u64,
    /// The tasks that RL has drawn.
    pub(crate) tasks_drawn: u64,
}

#[derive(Serialize, Deserialize)]
struct State {
    format_version: u64,
    position: Position,
    /// What must be the same for a resumed stage to be the same stage.
    inputs: Map<String, Value>,
}

pub(crate) struct Stage<'a> {
    job: &'a Job,
    name: &'static str,
    pub(crate) folder: PathBuf,
    pub(crate) position: Position,
    inputs: Map<String, Value>,
    harness: Value,
    metrics: JsonLog,
    _lock: Lock,
}

impl<'a> Stage<'a> {
    /// Opens the stage at its newest checkpoint. `inputs` is an object with at least `data`, a
    /// fingerprint. `harness` is what its adapters record.
    pub(crate) fn open(
        job: &'a Job,
        name: &'static str,
        inputs: &Value,
        harness: Value,
    ) -> Result<Self> {
        let lock = job.lock("training")?;
        job.check_model()?;
        let folder = job.config.run.dir.join(name);
        let inputs = inputs.as_object().cloned().unwrap_or_default();
        let mut position = Position::default();
        if let Some((_, newest)) = checkpoints(&folder).pop() {
            let state: State = read_versioned(&newest.join("state.json"))?;
            if let Some((key, then)) =
                state.inputs.iter().find(|(k, then)| inputs.get(*k) != Some(then))
            {
                let (folder, now) = (folder.display(), inputs.get(key).unwrap_or(&Value::Null));
                let message =
                    format!("cannot resume {folder}: its {key} has changed from {then} to {now}");
                return Err(bad_input(
                    message,
                    format!("undo that, change `run.dir`, or delete {folder}"),
                ));
            }
            position = state.position;
            job.progress.note(format!("{name}: resuming after step {}", position.step));
        }
        job.record_stage(name, inputs["data"].as_str().unwrap_or_default())?;
        remove_drafts(&folder);
        let metrics = open_metrics(&folder.join("metrics.jsonl"), position.step)?;
        Ok(Self { job, name, folder, position, inputs, harness, metrics, _lock: lock })
    }

    /// Stores the tasks that the stage trains on, for `eval` to compare its own with.
    pub(crate) fn record_tasks(
        &self,
        tasks: impl IntoIterator<Item = impl Into<Challenge>>,
    ) -> Result<()> {
        write_tasks(&self.folder.join(TRAINED_TASKS), tasks)
    }

    /// The trainer as the newest checkpoint left it, or a new one for the adapter from `first`.
    pub(crate) fn trainer<'d>(
        &self,
        decoder: &'d Decoder,
        first: impl FnOnce() -> Result<Adapter>,
    ) -> Result<Trainer<'d>> {
        let new = |adapter| {
            Trainer::new(decoder, adapter, self.job.config.trainer, self.job.config.optimizer)
        };
        let Some((_, newest)) = checkpoints(&self.folder).pop() else { return Ok(new(first()?)) };
        let mut trainer = new(Adapter::load(&newest.join("adapter"), decoder)?);
        trainer.load_optimizer(&newest)?;
        Ok(trainer)
    }

    /// Adds the present step's line, which has the keys of all the objects in `parts`.
    pub(crate) fn log(&mut self, learning_rate: f64, parts: &[Value]) -> Result<()> {
        let mut line = json!({"step": self.position.step, "learning_rate": learning_rate});
        for (key, value) in parts.iter().filter_map(Value::as_object).flatten() {
            line[key] = value.clone();
        }
        self.metrics.append(&line)
    }

    /// Saves the present position. Old checkpoints are removed only once the new one is whole.
    pub(crate) fn checkpoint(&self, trainer: &Trainer) -> Result<()> {
        let (position, inputs) = (self.position, self.inputs.clone());
        let path = self.folder.join(format!("checkpoints/step-{:06}", position.step));
        write_folder(&path, |folder| {
            self.job.save_adapter(trainer.adapter(), &self.harness, &folder.join("adapter"))?;
            trainer.save_optimizer(folder)?;
            write_json(
                &folder.join("state.json"),
                &State { format_version: FORMAT_VERSION, position, inputs },
            )
        })?;
        let run = &self.job.config.run;
        for (step, old) in checkpoints(&self.folder).iter().rev().skip(run.keep_checkpoints) {
            if !awaits_a_watcher(&run.dir, &name_of(self.name, *step)) {
                remove_folder(old)?;
            }
        }
        self.publish(trainer)
    }

    /// Ends the stage. It publishes again, as a crash may have followed the last checkpoint.
    pub(crate) fn finish(self, trainer: &Trainer) -> Result<()> {
        self.publish(trainer)?;
        self.job
            .progress
            .note(format!("the adapter is in {}", self.folder.join("adapter").display()));
        Ok(())
    }

    /// Makes the trainer's adapter the stage's last one.
    fn publish(&self, trainer: &Trainer) -> Result<()> {
        let save = |folder: &Path| self.job.save_adapter(trainer.adapter(), &self.harness, folder);
        write_folder(&self.folder.join("adapter"), save)
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path()))
}

/// A killed process leaves its half-written folders behind, and they can be large.
fn remove_drafts(stage: &Path) {
    for (name, path) in entries(stage).chain(entries(&stage.join("checkpoints"))) {
        if name.starts_with(arc_files::DRAFT_PREFIX) {
            let _ = fs::remove_dir_all(path);
        }
    }
}

/// The steps after the checkpoint will be taken again, so their lines are removed.
fn open_metrics(path: &Path, step: u64) -> Result<JsonLog> {
    if path.exists() {
        let step_of = |line: &str| line.parse::<Value>().ok()?["step"].as_u64();
        let text = read_text(path)?;
        let kept = text.lines().filter(|line| step_of(line).is_some_and(|own| own <= step));
        write_file(path, kept.flat_map(|line| [line, "\n"]).collect::<String>())?;
    }
    JsonLog::open(path)
}
