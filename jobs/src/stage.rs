//! A training stage's steps and its folder: metrics, checkpoints, and the last adapter.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;
use arc_files::{bad_input, remove_folder, write_folder, write_json};
use arc_model::{Adapter, Decoder};
use arc_puzzles::{Problem, write_tasks};
use arc_trainer::{NotFinite, Schedule, Trainer};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::checkpoints::{checkpoints, name_of};
use crate::eval::awaits_a_watcher;
use crate::job::Job;
use crate::leaks::TRAINED_TASKS;
use crate::metrics::Metrics;
use crate::rl::Curriculum;
use crate::run::{FORMAT_VERSION, Lock, read_versioned};

/// How far a stage has come. With the seed, this decides all that it draws next, so there is no
/// other random state.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Position {
    pub(crate) step: u64,
    pub(crate) curriculum: Curriculum,
}

/// What a step did.
pub(crate) struct Step {
    /// For the progress bar.
    pub(crate) status: String,
    /// Objects, whose keys together are the step's line of metrics.
    pub(crate) figures: Vec<Value>,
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
    position: Position,
    /// The step of the newest checkpoint.
    saved: u64,
    inputs: Map<String, Value>,
    harness: Value,
    metrics: Metrics<'a>,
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
        let mut inputs = inputs.as_object().cloned().unwrap_or_default();
        inputs.extend(job.model_inputs()?);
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
        let metrics = Metrics::of_stage(job, name, position.step)?;
        Ok(Self {
            job,
            name,
            folder,
            saved: position.step,
            position,
            inputs,
            harness,
            metrics,
            _lock: lock,
        })
    }

    /// Stores the tasks that the stage trains on, for `eval` to compare its own with.
    pub(crate) fn record_tasks(
        &self,
        tasks: impl IntoIterator<Item = impl Into<Problem>>,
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

    /// Takes the steps that are left. `take` is given the position that its step will reach.
    /// Whatever ends this early, the steps so far are saved if the adapter is still theirs.
    pub(crate) fn run(
        &mut self,
        trainer: &mut Trainer,
        schedule: Schedule,
        checkpoint_every: u64,
        mut take: impl FnMut(&mut Trainer, &mut Position) -> Result<Step>,
    ) -> Result<()> {
        let (job, first, steps) = (self.job, self.position.step + 1, schedule.steps);
        job.catch_signals()?;
        job.progress.begin(self.name, self.position.step.min(steps), steps);
        for step in first..=steps {
            let (started, updates) = (Instant::now(), trainer.updates());
            let mut position = Position { step, ..self.position.clone() };
            job.heed_followers();
            let taken = job
                .cancellation
                .check()
                .map_err(Into::into)
                .and_then(|()| take(trainer, &mut position));
            let Step { status, figures } = taken.inspect_err(|error| {
                if trainer.updates() == updates && !error.is::<NotFinite>() {
                    self.rescue(trainer);
                }
            })?;
            self.position = position;

            let seconds = started.elapsed().as_secs_f64();
            let mut line =
                json!({"step": step, "learning_rate": schedule.at(step), "seconds": seconds});
            for (key, value) in figures.iter().filter_map(Value::as_object).flatten() {
                line[key] = value.clone();
            }
            line["peak_memory_bytes"] = (job.peak_memory)().into();
            self.metrics.record(&line)?;
            job.progress.advance(step, status);
            if step == first && step < steps {
                let hours = seconds * (steps - step) as f64 / 3600.0;
                job.progress.note(format!(
                    "a step takes {seconds:.1} s, so the rest may take {hours:.1} hours"
                ));
            }
            // Only now is the newest checkpoint known to give a finite loss.
            if self.saved + 1 == step {
                self.prune()?;
            }
            if step % checkpoint_every == 0 || step == steps {
                self.checkpoint(trainer)?;
            }
        }
        job.progress.end();
        Ok(())
    }

    /// Ends the stage. It publishes again, as a crash may have followed the last checkpoint.
    pub(crate) fn finish(self, trainer: &Trainer) -> Result<()> {
        self.publish(trainer)?;
        self.prune()?;
        self.job
            .progress
            .note(format!("the adapter is in {}", self.folder.join("adapter").display()));
        Ok(())
    }

    fn rescue(&mut self, trainer: &Trainer) {
        let progress = &self.job.progress;
        match self.checkpoint(trainer) {
            Ok(()) if self.saved == 0 => {}
            Ok(()) => {
                progress.note(format!("step {} is saved: the same command resumes", self.saved));
            }
            Err(error) => progress.warn(format!("cannot save the steps so far: {error:#}")),
        }
    }

    /// Saves the present position, unless that is saved or nothing has been learnt.
    fn checkpoint(&mut self, trainer: &Trainer) -> Result<()> {
        let (position, inputs) = (self.position.clone(), self.inputs.clone());
        if position.step == self.saved || trainer.updates() == 0 {
            return Ok(());
        }
        let path = self.folder.join(format!("checkpoints/step-{:06}", position.step));
        write_folder(&path, |folder| {
            self.job.save_adapter(trainer.adapter(), &self.harness, &folder.join("adapter"))?;
            trainer.save_optimizer(folder)?;
            write_json(
                &folder.join("state.json"),
                &State { format_version: FORMAT_VERSION, position, inputs },
            )
        })?;
        self.saved = self.position.step;
        self.publish(trainer)
    }

    fn prune(&self) -> Result<()> {
        let run = &self.job.config.run;
        for (step, old) in checkpoints(&self.folder).iter().rev().skip(run.keep_checkpoints) {
            if !awaits_a_watcher(&run.dir, &name_of(self.name, *step)) {
                remove_folder(old)?;
            }
        }
        Ok(())
    }

    /// Makes the trainer's adapter the stage's last one.
    fn publish(&self, trainer: &Trainer) -> Result<()> {
        let save = |folder: &Path| self.job.save_adapter(trainer.adapter(), &self.harness, folder);
        write_folder(&self.folder.join("adapter"), save)
    }
}

/// A killed process leaves behind what it was writing or serving, and that can be large.
fn remove_drafts(stage: &Path) {
    let _ = fs::remove_dir_all(stage.join("serving"));
    let folders = [stage.to_owned(), stage.join("checkpoints"), stage.join("episodes")];
    for entry in folders.iter().flat_map(fs::read_dir).flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(arc_files::DRAFT_PREFIX) {
            let _ = fs::remove_dir_all(entry.path()).or_else(|_| fs::remove_file(entry.path()));
        }
    }
}
