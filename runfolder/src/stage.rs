//! A training stage's folder. It records each step of a training loop: metrics, checkpoints, and at
//! the end the adapter.
//!
//! A loop calls [`Stage::open`], [`Stage::begin`], [`Stage::end_step`] after each step, and finally
//! [`Stage::finish`].

use std::fs;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;
use arc_data::files::{DRAFT_PREFIX, remove_folder, write_file, write_json};
use arc_data::puzzles::write_tasks;
use arc_envs::{Preamble, TrainedTasks};
use arc_trainer::{LOSS_VERSION, NotFinite, Schedule, Trainer};
use serde_json::{Map, Value, json};

use crate::checkpoints::Checkpoints;
use crate::folder::RunFolder;
use crate::identity::Identity;
use crate::inputs::{LOSS_VERSION_KEY, READING_VERSION, READING_VERSION_KEY};
use crate::layout::{FORMAT_VERSION, HELD_OUT, TRAINED_ROWS, TRAINED_TASKS, UNFINISHED};
use crate::locks::Lock;
use crate::metrics::Metrics;
use crate::state::{CheckpointState, TrainerState};

pub struct StageSpec {
    pub name: &'static str,
    /// What must be unchanged for the stage to resume: an object with at least the key `data`,
    /// which holds a fingerprint of the training data.
    pub inputs: Value,
    /// The harness of the stage's episodes or traces.
    pub harness: Value,
    /// The system prompts and tools of the stage's episodes or traces.
    pub preambles: Vec<Preamble>,
    /// The ids of the tasks that are held out. `None` for a stage that was begun without a record.
    pub held_out: Option<Vec<String>>,
    /// The adapter that the stage continues.
    pub start: Option<PathBuf>,
    pub schedule: Schedule,
    pub checkpoint_every: u64,
    /// The number of steps between the checkpoints that are evaluated.
    pub eval_every: Option<u64>,
    /// The step whose checkpoint to go back to. By default the stage resumes from its newest
    /// undamaged checkpoint.
    pub resume_from: Option<u64>,
}

/// An open stage, which holds the run's lock.
pub struct Stage<'a> {
    pub(crate) run: RunFolder<'a>,
    peak_memory: fn() -> Option<u64>,
    spec: StageSpec,
    pub(crate) checkpoints: Checkpoints<'a>,
    state: TrainerState,
    /// The step of the newest checkpoint, or 0 if there is none.
    saved_step: u64,
    /// See [`crate::inputs`].
    inputs: Map<String, Value>,
    /// The record for the stage's adapters. Its recipe lacks the stage's own steps.
    identity: Identity,
    pub(crate) metrics: Metrics<'a>,
    /// `None` before [`Stage::begin`], after [`Stage::halt`], and once recording a step has failed.
    running: Option<RunningLoop>,
    _lock: Lock,
}

/// What a stage tracks while its training loop runs.
#[derive(Clone, Copy)]
struct RunningLoop {
    first_step: u64,
    step_started: Instant,
    /// The trainer's number of updates at the end of the last step. As long as the trainer has made
    /// no further update, its adapter is still that step's.
    updates_at_last_step: u64,
    /// The trainer's number of updates at the newest checkpoint.
    updates_at_checkpoint: u64,
    has_warned_of_retry: bool,
}

impl<'a> Stage<'a> {
    /// Locks the run, and prepares the stage's folder to start or to resume.
    pub fn open(
        run: RunFolder<'a>,
        peak_memory: fn() -> Option<u64>,
        spec: StageSpec,
        tasks: &TrainedTasks,
    ) -> Result<Self> {
        let lock = run.lock("training")?;
        run.check_model()?;
        let name = spec.name;
        let checkpoints = Checkpoints { run, stage: name };

        let inputs = all_inputs(run, &spec)?;
        let mut state = TrainerState::default();
        if let Some(stored) = checkpoints.load_state(spec.resume_from)? {
            checkpoints.check_resumable(&spec, &stored, &inputs)?;
            state = stored.position;
            run.progress.note(format!("{name}: resuming after step {}", state.step));
        }
        let step = state.step;
        let identity = adapter_identity(run, &spec, tasks)?;

        match &spec.start {
            Some(start) if step == 0 => run.keep_start(name, start)?,
            _ => run.keep_missing_start(name)?,
        }
        // More SFT would replace the adapter that RL began with.
        run.keep_missing_start("rl")?;

        let goes_back = spec.resume_from.is_some();
        checkpoints.set_aside_after(step)?;
        if goes_back {
            checkpoints.set_aside_records_after(step)?;
        }

        let folder = checkpoints.stage_folder();
        let is_finished = step == spec.schedule.steps;
        run.record_stage(name, inputs["data"].as_str().unwrap_or_default())?;
        run.record_config(name, step, is_finished)?;
        remove_leftovers(&folder);
        let metrics = Metrics::of_stage(run, name, step)?;
        record_tasks(&folder, tasks, &spec)?;

        let stage = Self {
            run,
            peak_memory,
            spec,
            checkpoints,
            state,
            saved_step: step,
            inputs,
            identity,
            metrics,
            running: None,
            _lock: lock,
        };
        if goes_back {
            stage.publish()?;
        }
        Ok(stage)
    }

    /// The state as of the last step. A checkpoint stores whatever it holds at the end of a step.
    pub fn state(&mut self) -> &mut TrainerState {
        &mut self.state
    }

    pub fn newest_checkpoint(&self) -> Option<PathBuf> {
        (self.saved_step > 0).then(|| self.checkpoints.path(self.saved_step))
    }

    pub fn steps_left(&self) -> RangeInclusive<u64> {
        self.state.step + 1..=self.spec.schedule.steps
    }

    /// Starts the progress bar and the clock. Returns the steps that are left.
    pub fn begin(&mut self, trainer: &Trainer) -> Result<RangeInclusive<u64>> {
        let steps = self.steps_left();
        self.run.progress.begin(self.spec.name, self.state.step, *steps.end());
        self.running = Some(RunningLoop {
            first_step: *steps.start(),
            step_started: Instant::now(),
            updates_at_last_step: trainer.updates(),
            updates_at_checkpoint: trainer.updates(),
            has_warned_of_retry: false,
        });
        Ok(steps)
    }

    /// Records the next step, and saves a checkpoint if one is due.
    ///
    /// `status` is for the progress bar. `figures` are JSON objects that are merged into the step's line of
    /// metrics.
    pub fn end_step(&mut self, trainer: &Trainer, status: String, figures: &[Value]) -> Result<()> {
        // `running` is put back only if all of this succeeds, so that `finish` does not repeat a
        // write that has failed.
        let mut running = self.running.take().expect("the stage has begun");
        self.state.step += 1;
        let step = self.state.step;
        let seconds = running.step_started.elapsed().as_secs_f64();

        let line = self.metrics_line(step, seconds, figures);
        self.metrics.record(&line)?;

        self.run.progress.advance(step, status);
        if step == running.first_step {
            self.note_time_left(step, seconds);
        }
        if trainer.retries() > 0 && !running.has_warned_of_retry {
            running.has_warned_of_retry = true;
            self.run.progress.warn(format!(
                "step {step} ran out of memory, and was taken again with less kept; a lower \
                 `devices.memory_gb` or `trainer.micro_batch_tokens` saves that time"
            ));
        }

        // Old checkpoints are pruned one step after a new one is saved, because only then is the
        // new one known to give a finite loss.
        if step == self.saved_step + 1 {
            self.checkpoints.prune(&self.metrics.ratings)?;
        }
        if self.saves_after(step) {
            self.save_checkpoint(trainer)?;
            running.updates_at_checkpoint = trainer.updates();
        }

        running.step_started = Instant::now();
        running.updates_at_last_step = trainer.updates();
        self.running = Some(running);
        Ok(())
    }

    fn metrics_line(&self, step: u64, seconds: f64, figures: &[Value]) -> Value {
        let learning_rate = self.spec.schedule.at(step);
        let mut line = json!({"step": step, "learning_rate": learning_rate, "seconds": seconds});
        for (key, value) in figures.iter().filter_map(Value::as_object).flatten() {
            line[key] = value.clone();
        }
        line["peak_memory_bytes"] = (self.peak_memory)().into();
        line
    }

    /// Estimates the remaining time from one step, which took `seconds`.
    fn note_time_left(&self, step: u64, seconds: f64) {
        let last_step = self.spec.schedule.steps;
        if step < last_step {
            let time_left = duration_in_words(seconds * (last_step - step) as f64);
            let note = format!("a step takes {seconds:.1} s; about {time_left} left");
            self.run.progress.note(note);
        }
    }

    /// Whether a checkpoint is saved after `step`.
    pub fn saves_after(&self, step: u64) -> bool {
        step == self.spec.schedule.steps
            || step.is_multiple_of(self.spec.checkpoint_every)
            || self.run.config.run.keep_every.is_some_and(|every| step.is_multiple_of(every))
            || self.spec.eval_every.is_some_and(|every| step.is_multiple_of(every))
    }

    /// The last step, if it has a checkpoint that is due an evaluation.
    pub fn step_to_evaluate(&self) -> Option<u64> {
        let step = self.state.step;
        let is_due = step == self.spec.schedule.steps || step.is_multiple_of(self.spec.eval_every?);
        (is_due && step > 0 && step == self.saved_step).then_some(step)
    }

    /// Runs `work` between two steps. It may show a progress bar of its own, and its time counts for
    /// no step.
    pub fn paused<T>(&mut self, work: impl FnOnce() -> T) -> T {
        self.run.progress.end();
        let result = work();
        if let Some(running) = &mut self.running {
            self.run.progress.begin(self.spec.name, self.state.step, self.spec.schedule.steps);
            running.step_started = Instant::now();
        }
        result
    }

    /// Whether the last step is due a check on the held-out tasks, and has not had one.
    pub fn lacks_validation(&self) -> bool {
        let step = self.state.step;
        self.saves_after(step) && !self.metrics.ratings.held_out.contains_key(&step)
    }

    /// Saves what has been learnt since the last checkpoint, and records no more steps.
    pub fn halt(&mut self, trainer: &Trainer) {
        self.run.progress.end();
        if let Some(running) = self.running.take()
            && running.updates_at_checkpoint != trainer.updates()
        {
            self.save_before_stopping(trainer);
        }
    }

    /// Goes back to the checkpoint at `step`, or with 0 to the start, and sets the later steps
    /// aside.
    pub fn go_back(&mut self, step: u64) -> Result<()> {
        let stored = self.checkpoints.load_state(Some(step))?;
        self.checkpoints.set_aside_after(step)?;
        self.checkpoints.set_aside_records_after(step)?;

        self.state = stored.map(|stored| stored.position).unwrap_or_default();
        self.saved_step = step;
        let is_finished = false;
        self.run.record_config(self.spec.name, step, is_finished)?;
        self.metrics = Metrics::of_stage(self.run, self.spec.name, step)?;
        self.publish()
    }

    /// Ends the stage with the result of its loop. After a failure the finished steps are saved,
    /// unless the failed step has already changed the adapter, or its numbers were not finite.
    pub fn finish(&mut self, trainer: &Trainer, result: Result<()>) -> Result<()> {
        if let Err(error) = result {
            let is_at_last_step = self
                .running
                .is_some_and(|running| running.updates_at_last_step == trainer.updates());
            if is_at_last_step && !error.is::<NotFinite>() {
                self.save_before_stopping(trainer);
            }
            return Err(error);
        }

        self.run.progress.end();
        // An earlier process may have crashed between saving its last checkpoint and publishing it.
        self.publish()?;
        self.checkpoints.prune(&self.metrics.ratings)?;

        let adapter = self.checkpoints.stage_folder().join("adapter");
        self.run.progress.note(format!("the adapter is in {}", adapter.display()));
        Ok(())
    }

    /// Tries to save a checkpoint, and tells the user how that went.
    fn save_before_stopping(&mut self, trainer: &Trainer) {
        if let Err(error) = self.save_checkpoint(trainer) {
            self.run.progress.warn(format!("cannot save the steps so far: {error:#}"));
        } else if self.saved_step > 0 {
            let note = format!("step {} is saved: the same command resumes", self.saved_step);
            self.run.progress.note(note);
        }
    }

    /// Saves the present state, unless it is already saved or nothing has been learnt.
    fn save_checkpoint(&mut self, trainer: &Trainer) -> Result<()> {
        if self.state.step == self.saved_step || trainer.updates() == 0 {
            return Ok(());
        }

        let state = CheckpointState {
            format_version: FORMAT_VERSION,
            position: self.state.clone(),
            inputs: self.inputs.clone(),
        };
        self.checkpoints.save(trainer, &self.identity, &state)?;
        self.saved_step = self.state.step;
        self.publish()
    }

    /// Makes the newest checkpoint's adapter the stage's own, and marks whether steps are left.
    fn publish(&self) -> Result<()> {
        let folder = self.checkpoints.stage_folder();
        if self.saved_step == 0 {
            // Any adapter here is the copy from a checkpoint that has been set aside.
            let adapter = folder.join("adapter");
            if adapter.exists() {
                remove_folder(&adapter)?;
            }
            return Ok(());
        }

        // The marker is written before the adapter and removed after it, so that a crash never
        // leaves an unfinished adapter that looks finished.
        let unfinished_marker = folder.join(UNFINISHED);
        let last_step = self.spec.schedule.steps;
        if self.saved_step < last_step {
            write_file(&unfinished_marker, "")?;
        }
        self.checkpoints.publish(self.saved_step)?;
        if self.saved_step == last_step && unfinished_marker.exists() {
            fs::remove_file(unfinished_marker)?;
        }
        Ok(())
    }
}

/// The inputs that the stage names, together with the model's and this release's.
fn all_inputs(run: RunFolder, spec: &StageSpec) -> Result<Map<String, Value>> {
    let mut inputs = spec.inputs.as_object().cloned().unwrap_or_default();
    inputs.extend(run.model.facts()?);
    inputs.insert(LOSS_VERSION_KEY.to_owned(), LOSS_VERSION.into());
    inputs.insert(READING_VERSION_KEY.to_owned(), READING_VERSION.into());
    Ok(inputs)
}

/// The record for a stage's adapters. It inherits the starting adapter's recipe and tasks.
fn adapter_identity(run: RunFolder, spec: &StageSpec, tasks: &TrainedTasks) -> Result<Identity> {
    let ancestor = match &spec.start {
        Some(start) => Identity::read(start)?,
        None => Identity::default(),
    };
    let mut trained_on = ancestor.trained_on;
    trained_on.add(tasks);

    Ok(Identity {
        harness: spec.harness.clone(),
        preambles: spec.preambles.clone(),
        model: Some(run.model_identity()?),
        chat_format: Some(run.model.format.family()),
        base: serde_json::from_value(run.model.variation())?,
        targets: Some(run.config.lora.targets.clone()),
        recipe: ancestor.recipe,
        trained_on,
    })
}

/// Stores which tasks a stage trains on, and which ones it holds out.
fn record_tasks(stage_folder: &Path, tasks: &TrainedTasks, spec: &StageSpec) -> Result<()> {
    write_tasks(&stage_folder.join(TRAINED_TASKS), &tasks.puzzles)?;
    if !tasks.row_keys.is_empty() {
        write_json(&stage_folder.join(TRAINED_ROWS), &tasks.row_keys)?;
    }
    if let Some(ids) = &spec.held_out {
        write_json(&stage_folder.join(HELD_OUT), ids)?;
    }
    Ok(())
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

/// Deletes what a killed process was writing or serving, which can be large. Errors are ignored.
fn remove_leftovers(stage_folder: &Path) {
    let _ = fs::remove_dir_all(stage_folder.join("serving"));

    let folders =
        [stage_folder.to_owned(), stage_folder.join("checkpoints"), stage_folder.join("episodes")];
    for folder in folders {
        let Ok(entries) = fs::read_dir(folder) else { continue };
        for entry in entries.flatten() {
            if entry.file_name().to_string_lossy().starts_with(DRAFT_PREFIX) {
                let draft = entry.path();
                let _ = fs::remove_dir_all(&draft).or_else(|_| fs::remove_file(&draft));
            }
        }
    }
}
