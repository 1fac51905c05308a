//! A training stage's folder. It records each step of a loop: metrics, checkpoints, and at the end
//! the adapter.

use std::fs;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;
use arc_data::files::{remove_folder, write_file, write_json};
use arc_data::puzzles::write_tasks;
use arc_envs::Preamble;
use arc_envs::TrainedTasks;
use arc_trainer::{LOSS_VERSION, NotFinite, Schedule, Trainer};
use serde_json::{Map, Value, json};

use crate::checkpoints::Checkpoints;
use crate::folder::{Lock, RunFolder};
use crate::identity::Identity;
use crate::inputs;
use crate::layout::{FORMAT_VERSION, HELD_OUT, TRAINED_ROWS, TRAINED_TASKS, UNFINISHED};
use crate::metrics::Metrics;
use crate::state::{State, TrainerState};

/// A step's line for the progress bar, and objects whose keys together are its metrics.
pub type StepLog = (String, Vec<Value>);

pub struct StageSpec {
    pub name: &'static str,
    /// What must be the same for a resumed stage to be the same stage: an object with at least
    /// `data`, a fingerprint.
    pub inputs: Value,
    /// The harness, system prompts and tools of its episodes or traces.
    pub harness: Value,
    pub preambles: Vec<Preamble>,
    /// The ids of the tasks that are held out. `None` for a stage that was begun without a record.
    pub held_out: Option<Vec<String>>,
    /// The adapter that it continues.
    pub start: Option<PathBuf>,
    pub schedule: Schedule,
    pub checkpoint_every: u64,
    /// Go back to this step's checkpoint. By default it resumes from the newest that is whole.
    pub resume_from: Option<u64>,
}

/// An open stage, which holds the run's lock.
pub struct Stage<'a> {
    pub(crate) run: RunFolder<'a>,
    peak_memory: fn() -> Option<u64>,
    spec: StageSpec,
    pub(crate) checkpoints: Checkpoints<'a>,
    state: TrainerState,
    /// The step of the newest checkpoint.
    saved: u64,
    inputs: Map<String, Value>,
    /// That of its adapters, without its own steps.
    identity: Identity,
    pub(crate) metrics: Metrics<'a>,
    /// Set by [`Stage::begin`].
    pace: Option<Pace>,
    _lock: Lock,
}

#[derive(Clone, Copy)]
struct Pace {
    first_step: u64,
    step_started: Instant,
    /// The trainer's count after the last step. While it has that, its adapter is that step's.
    updates: u64,
    /// The same at the newest checkpoint.
    saved_updates: u64,
    has_retried: bool,
}

impl<'a> Stage<'a> {
    pub fn open(
        run: RunFolder<'a>,
        peak_memory: fn() -> Option<u64>,
        spec: StageSpec,
        tasks: &TrainedTasks,
    ) -> Result<Self> {
        let _lock = run.lock("training")?;
        run.check_model()?;
        let (name, checkpoints) = (spec.name, Checkpoints { run, stage: spec.name });
        let mut inputs = spec.inputs.as_object().cloned().unwrap_or_default();
        inputs.extend(run.model.facts()?);
        inputs.insert(inputs::LOSS.to_owned(), LOSS_VERSION.into());
        inputs.insert(inputs::READING.to_owned(), inputs::READING_VERSION.into());
        let mut state = TrainerState::default();
        if let Some(stored) = checkpoints.find(spec.resume_from)? {
            checkpoints.check_resumable(&spec, &stored, &inputs)?;
            state = stored.position;
            run.progress.note(format!("{name}: resuming after step {}", state.step));
        }
        let identity = identity_of(run, &spec, tasks)?;
        match &spec.start {
            Some(start) if state.step == 0 => run.keep_start(name, start)?,
            _ => run.keep_missing_start(name)?,
        }
        // More SFT replaces the adapter that RL began with.
        run.keep_missing_start("rl")?;
        checkpoints.set_aside_after(state.step)?;
        if spec.resume_from.is_some() {
            checkpoints.set_aside_records_after(state.step)?;
        }
        let (folder, is_finished) = (checkpoints.folder(), state.step == spec.schedule.steps);
        run.record_stage(name, inputs["data"].as_str().unwrap_or_default())?;
        run.record_config(name, state.step, is_finished)?;
        remove_drafts(&folder);
        let (saved, metrics) = (state.step, Metrics::of_stage(run, name, state.step)?);
        write_tasks(&folder.join(TRAINED_TASKS), &tasks.puzzles)?;
        if !tasks.row_keys.is_empty() {
            write_json(&folder.join(TRAINED_ROWS), &tasks.row_keys)?;
        }
        if let Some(ids) = &spec.held_out {
            write_json(&folder.join(HELD_OUT), ids)?;
        }
        let stage = Self {
            run,
            peak_memory,
            spec,
            checkpoints,
            state,
            saved,
            inputs,
            identity,
            metrics,
            pace: None,
            _lock,
        };
        if stage.spec.resume_from.is_some() {
            stage.publish()?;
        }
        Ok(stage)
    }

    /// As of the last step. A checkpoint stores what it holds at the end of a step.
    pub fn state(&mut self) -> &mut TrainerState {
        &mut self.state
    }

    pub fn newest_checkpoint(&self) -> Option<PathBuf> {
        (self.saved > 0).then(|| self.checkpoints.path(self.saved))
    }

    pub fn steps_left(&self) -> RangeInclusive<u64> {
        self.state.step + 1..=self.spec.schedule.steps
    }

    /// Returns the steps that are left.
    pub fn begin(&mut self, trainer: &Trainer) -> Result<RangeInclusive<u64>> {
        let (first_step, last_step) = self.steps_left().into_inner();
        self.run.progress.begin(self.spec.name, self.state.step, last_step);
        let (step_started, updates) = (Instant::now(), trainer.updates());
        self.pace = Some(Pace {
            first_step,
            step_started,
            updates,
            saved_updates: updates,
            has_retried: false,
        });
        Ok(first_step..=last_step)
    }

    /// Records the next step, and saves a checkpoint if one is due.
    pub fn end_step(&mut self, trainer: &Trainer, (status, figures): StepLog) -> Result<()> {
        // It is put back only if all of this succeeds, so that a failed write is not tried again.
        let (mut pace, schedule) =
            (self.pace.take().expect("the stage has begun"), self.spec.schedule);
        self.state.step += 1;
        let (step, seconds) = (self.state.step, pace.step_started.elapsed().as_secs_f64());
        let mut line =
            json!({"step": step, "learning_rate": schedule.at(step), "seconds": seconds});
        for (key, value) in figures.iter().filter_map(Value::as_object).flatten() {
            line[key] = value.clone();
        }
        line["peak_memory_bytes"] = (self.peak_memory)().into();
        self.metrics.record(&line)?;
        self.run.progress.advance(step, status);
        if step == pace.first_step && step < schedule.steps {
            let left = duration_in_words(seconds * (schedule.steps - step) as f64);
            self.run.progress.note(format!("a step takes {seconds:.1} s; about {left} left"));
        }
        if trainer.retries() > 0 && !std::mem::replace(&mut pace.has_retried, true) {
            self.run.progress.warn(format!(
                "step {step} ran out of memory, and was taken again with less kept; a lower \
                 `devices.memory_gb` or `trainer.micro_batch_tokens` saves that time"
            ));
        }
        // Only now is the newest checkpoint known to give a finite loss.
        if self.saved + 1 == step {
            self.checkpoints.prune(&self.metrics.ratings)?;
        }
        if self.saves_after(step) {
            self.checkpoint(trainer)?;
            pace.saved_updates = trainer.updates();
        }
        self.pace = Some(Pace { step_started: Instant::now(), updates: trainer.updates(), ..pace });
        Ok(())
    }

    /// Whether a checkpoint is saved after that step.
    pub fn saves_after(&self, step: u64) -> bool {
        let intervals = [Some(self.spec.checkpoint_every), self.run.config.run.keep_every];
        step == self.spec.schedule.steps
            || intervals.iter().flatten().any(|every| step.is_multiple_of(*every))
    }

    /// Whether the present adapter is one that held-out tasks rate, and they have not.
    pub fn lacks_validation(&self) -> bool {
        let step = self.state.step;
        self.saves_after(step) && !self.metrics.ratings.held_out.contains_key(&step)
    }

    /// Saves what has been learnt since the last checkpoint, and records no more steps.
    pub fn halt(&mut self, trainer: &Trainer) {
        self.run.progress.end();
        if self.pace.take().is_some_and(|pace| pace.saved_updates != trainer.updates()) {
            self.rescue(trainer);
        }
    }

    /// Goes back to that step's checkpoint, or with 0 to the start, and sets the later steps aside.
    pub fn go_back(&mut self, step: u64) -> Result<()> {
        let stored = self.checkpoints.find(Some(step))?;
        self.checkpoints.set_aside_after(step)?;
        self.checkpoints.set_aside_records_after(step)?;
        (self.state, self.saved) = (stored.map(|stored| stored.position).unwrap_or_default(), step);
        self.run.record_config(self.spec.name, step, false)?;
        self.metrics = Metrics::of_stage(self.run, self.spec.name, step)?;
        self.publish()
    }

    /// Ends the stage with the result of its loop. After a failure the steps so far are saved, if
    /// the adapter is still theirs.
    pub fn finish(&mut self, trainer: &Trainer, result: Result<()>) -> Result<()> {
        if let Err(error) = result {
            let is_intact = self.pace.is_some_and(|pace| pace.updates == trainer.updates());
            if is_intact && !error.is::<NotFinite>() {
                self.rescue(trainer);
            }
            return Err(error);
        }
        self.run.progress.end();
        // Again, as a crash may have followed the last checkpoint.
        self.publish()?;
        self.checkpoints.prune(&self.metrics.ratings)?;
        let adapter = self.checkpoints.folder().join("adapter");
        self.run.progress.note(format!("the adapter is in {}", adapter.display()));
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
        let state = State { format_version: FORMAT_VERSION, position, inputs };
        self.checkpoints.save(trainer, &self.identity, &state)?;
        self.saved = self.state.step;
        self.publish()
    }

    /// Makes the newest checkpoint's adapter the stage's.
    fn publish(&self) -> Result<()> {
        let [mark, adapter] =
            [UNFINISHED, "adapter"].map(|name| self.checkpoints.folder().join(name));
        if self.saved == 0 {
            // It is a copy of a checkpoint's, which has been set aside.
            return if adapter.exists() { remove_folder(&adapter) } else { Ok(()) };
        }
        if self.saved < self.spec.schedule.steps {
            write_file(&mark, "")?;
        }
        self.checkpoints.publish(self.saved)?;
        if self.saved == self.spec.schedule.steps && mark.exists() {
            fs::remove_file(mark)?;
        }
        Ok(())
    }
}

fn identity_of(run: RunFolder, spec: &StageSpec, tasks: &TrainedTasks) -> Result<Identity> {
    let start = spec.start.as_deref().map(Identity::read).transpose()?.unwrap_or_default();
    let mut trained_on = start.trained_on;
    trained_on.add(tasks);
    Ok(Identity {
        harness: spec.harness.clone(),
        preambles: spec.preambles.clone(),
        model: Some(run.model_identity()?),
        chat_format: Some(run.model.format.family()),
        base: serde_json::from_value(run.model.variation())?,
        targets: Some(run.config.lora.targets.clone()),
        recipe: start.recipe,
        trained_on,
    })
}

/// Such as `40 seconds`, `2 minutes` or `3.5 hours`.
fn duration_in_words(seconds: f64) -> String {
    const MINUTE: f64 = 60.0;
    const HOUR: f64 = 60.0 * MINUTE;
    if seconds < 1.5 * MINUTE {
        format!("{:.0} seconds", seconds.max(2.0))
    } else if seconds < 1.5 * HOUR {
        format!("{:.0} minutes", seconds / MINUTE)
    } else {
        format!("{:.1} hours", seconds / HOUR)
    }
}

/// A killed process leaves behind what it was writing or serving, and that can be large.
fn remove_drafts(stage: &Path) {
    let _ = fs::remove_dir_all(stage.join("serving"));
    let folders = [stage.to_owned(), stage.join("checkpoints"), stage.join("episodes")];
    for entry in folders.iter().flat_map(fs::read_dir).flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(arc_data::files::DRAFT_PREFIX) {
            let _ = fs::remove_dir_all(entry.path()).or_else(|_| fs::remove_file(entry.path()));
        }
    }
}
