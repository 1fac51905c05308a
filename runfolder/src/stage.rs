//! A training stage's folder. It records each step of a loop: metrics, checkpoints, and at the end
//! the adapter.

use std::fs;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;
use arc_files::{bad_input, remove_folder, write_folder, write_json};
use arc_model::{Adapter, Decoder};
use arc_puzzles::{Problem, write_tasks};
use arc_setup::Workers;
use arc_trainer::{NotFinite, Schedule, Trainer};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::folder::{Lock, RunFolder};
use crate::layout::{FORMAT_VERSION, TRAINED_TASKS, checkpoints, name_of, read_versioned};
use crate::metrics::Metrics;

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

/// A step's line for the progress bar, and objects whose keys together are its metrics.
pub type StepLog = (String, Vec<Value>);

#[derive(Serialize, Deserialize)]
struct State {
    format_version: u64,
    position: TrainerState,
    /// What must be the same for a resumed stage to be the same stage.
    inputs: Map<String, Value>,
}

/// An open stage, which holds the run's lock.
pub struct Stage<'a> {
    run: RunFolder<'a>,
    workers: Workers<'a>,
    name: &'static str,
    folder: PathBuf,
    state: TrainerState,
    /// The step of the newest checkpoint.
    saved: u64,
    inputs: Map<String, Value>,
    harness: Value,
    metrics: Metrics<'a>,
    /// Set by [`Stage::begin`].
    pace: Option<Pace>,
    _lock: Lock,
}

#[derive(Clone, Copy)]
struct Pace {
    schedule: Schedule,
    checkpoint_every: u64,
    first_step: u64,
    step_started: Instant,
    /// The trainer's count after the last step. While it has that, its adapter is that step's.
    updates: u64,
}

/// The trainer as `checkpoint` left it, or a new one for the adapter from `first`.
pub fn resume_trainer<'d>(
    workers: Workers,
    decoder: &'d Decoder,
    checkpoint: Option<PathBuf>,
    first: impl FnOnce() -> Result<Adapter>,
) -> Result<Trainer<'d>> {
    let Some(checkpoint) = checkpoint else { return Ok(workers.trainer(decoder, first()?)) };
    let mut trainer =
        workers.trainer(decoder, Adapter::load(&checkpoint.join("adapter"), decoder)?);
    trainer.load_optimizer(&checkpoint)?;
    Ok(trainer)
}

impl<'a> Stage<'a> {
    /// Opens the stage at its newest checkpoint. `inputs` is an object with at least `data`, a
    /// fingerprint. `harness` is what its adapters record, and `tasks` are what it trains on.
    pub fn open(
        run: RunFolder<'a>,
        workers: Workers<'a>,
        name: &'static str,
        (inputs, harness): (&Value, Value),
        tasks: impl IntoIterator<Item = impl Into<Problem>>,
    ) -> Result<Self> {
        let _lock = run.lock("training")?;
        run.check_model()?;
        let folder = run.dir().join(name);
        let mut inputs = inputs.as_object().cloned().unwrap_or_default();
        inputs.extend(run.model.facts()?);
        let mut state = TrainerState::default();
        if let Some((_, newest)) = checkpoints(&folder).pop() {
            let stored: State = read_versioned(&newest.join("state.json"))?;
            let changed = stored.inputs.iter().find(|(key, then)| inputs.get(*key) != Some(then));
            if let Some((key, then)) = changed {
                let (folder, now) = (folder.display(), inputs.get(key).unwrap_or(&Value::Null));
                let message =
                    format!("cannot resume {folder}: its {key} has changed from {then} to {now}");
                let hint = format!("undo that, change `run.dir`, or delete {folder}");
                return Err(bad_input(message, hint));
            }
            state = stored.position;
            run.progress.note(format!("{name}: resuming after step {}", state.step));
        }
        run.record_stage(name, inputs["data"].as_str().unwrap_or_default())?;
        remove_drafts(&folder);
        let (saved, metrics) = (state.step, Metrics::of_stage(run, name, state.step)?);
        write_tasks(&folder.join(TRAINED_TASKS), tasks)?;
        let pace = None;
        Ok(Self { run, workers, name, folder, state, saved, inputs, harness, metrics, pace, _lock })
    }

    /// As of the last step. A checkpoint stores what it holds at the end of a step.
    pub fn state(&mut self) -> &mut TrainerState {
        &mut self.state
    }

    pub fn newest_checkpoint(&self) -> Option<PathBuf> {
        checkpoints(&self.folder).pop().map(|(_, folder)| folder)
    }

    /// Returns the steps that are left. From now on a signal saves the steps so far.
    pub fn begin(
        &mut self,
        trainer: &Trainer,
        schedule: Schedule,
        checkpoint_every: u64,
    ) -> Result<RangeInclusive<u64>> {
        self.workers.catch_signals()?;
        self.run.progress.begin(self.name, self.state.step.min(schedule.steps), schedule.steps);
        let (first_step, updates) = (self.state.step + 1, trainer.updates());
        let step_started = Instant::now();
        self.pace = Some(Pace { schedule, checkpoint_every, first_step, step_started, updates });
        self.check_cancellation(schedule)?;
        Ok(first_step..=schedule.steps)
    }

    /// Records the next step, and saves a checkpoint if one is due. Fails once the job is cancelled.
    pub fn end_step(&mut self, trainer: &Trainer, (status, figures): StepLog) -> Result<()> {
        // It is put back only if all of this succeeds, so that a failed write is not tried again.
        let pace @ Pace { schedule, .. } = self.pace.take().expect("the stage has begun");
        self.state.step += 1;
        let (step, seconds) = (self.state.step, pace.step_started.elapsed().as_secs_f64());
        let mut line =
            json!({"step": step, "learning_rate": schedule.at(step), "seconds": seconds});
        for (key, value) in figures.iter().filter_map(Value::as_object).flatten() {
            line[key] = value.clone();
        }
        line["peak_memory_bytes"] = (self.workers.peak_memory)().into();
        self.metrics.record(&line)?;
        self.run.progress.advance(step, status);
        if step == pace.first_step && step < schedule.steps {
            let hours = seconds * (schedule.steps - step) as f64 / 3600.0;
            let note =
                format!("a step takes {seconds:.1} s, so the rest may take {hours:.1} hours");
            self.run.progress.note(note);
        }
        // Only now is the newest checkpoint known to give a finite loss.
        if self.saved + 1 == step {
            self.prune()?;
        }
        if step % pace.checkpoint_every == 0 || step == schedule.steps {
            self.checkpoint(trainer)?;
        }
        self.pace = Some(Pace { step_started: Instant::now(), updates: trainer.updates(), ..pace });
        self.check_cancellation(schedule)
    }

    /// Ends the stage with the result of its loop. After a failure the steps so far are saved, if
    /// the adapter is still theirs.
    pub fn finish(mut self, trainer: &Trainer, result: Result<()>) -> Result<()> {
        if let Err(error) = result {
            let is_intact = self.pace.is_some_and(|pace| pace.updates == trainer.updates());
            if is_intact && !error.is::<NotFinite>() {
                self.rescue(trainer);
            }
            return Err(error);
        }
        self.run.progress.end();
        // Again, as a crash may have followed the last checkpoint.
        self.publish(trainer)?;
        self.prune()?;
        let adapter = self.folder.join("adapter");
        self.run.progress.note(format!("the adapter is in {}", adapter.display()));
        Ok(())
    }

    /// A stage that has no step left ends as usual.
    fn check_cancellation(&self, schedule: Schedule) -> Result<()> {
        self.workers.forward_signals();
        if self.state.step < schedule.steps {
            self.workers.cancellation.check()?;
        }
        Ok(())
    }

    fn rescue(&mut self, trainer: &Trainer) {
        let progress = self.run.progress;
        match self.checkpoint(trainer) {
            Ok(()) if self.saved == 0 => {}
            Ok(()) => {
                progress.note(format!("step {} is saved: the same command resumes", self.saved));
            }
            Err(error) => progress.warn(format!("cannot save the steps so far: {error:#}")),
        }
    }

    /// Saves the present state, unless that is saved or nothing has been learnt.
    fn checkpoint(&mut self, trainer: &Trainer) -> Result<()> {
        let (position, inputs) = (self.state.clone(), self.inputs.clone());
        if position.step == self.saved || trainer.updates() == 0 {
            return Ok(());
        }
        let path = self.folder.join(format!("checkpoints/step-{:06}", position.step));
        write_folder(&path, |folder| {
            self.run.save_adapter(trainer.adapter(), &self.harness, &folder.join("adapter"))?;
            trainer.save_optimizer(folder)?;
            let state = State { format_version: FORMAT_VERSION, position, inputs };
            write_json(&folder.join("state.json"), &state)
        })?;
        self.saved = self.state.step;
        self.publish(trainer)
    }

    fn prune(&self) -> Result<()> {
        let kept = self.run.config.run.keep_checkpoints;
        for (step, old) in checkpoints(&self.folder).iter().rev().skip(kept) {
            if !self.run.awaits_a_watcher(&name_of(self.name, *step)) {
                remove_folder(old)?;
            }
        }
        Ok(())
    }

    /// Makes the trainer's adapter the stage's last one.
    fn publish(&self, trainer: &Trainer) -> Result<()> {
        let save = |folder: &Path| self.run.save_adapter(trainer.adapter(), &self.harness, folder);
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
