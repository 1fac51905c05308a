use std::collections::HashSet;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result};
use arc_data::files::{JsonLog, bad_input};
use arc_settings::Config;
use serde_json::Value;

use crate::base_model::BaseModel;
use crate::layout::{HELD_OUT, RESULT, STAGES, checkpoints, is_name, name_of, read_versioned};
use crate::progress::Progress;
use crate::tracker::StartTracker;

/// Each watcher holds a shared lock on this file in the run folder.
const WATCHING: &str = ".watching.lock";

/// The folder of a config's run. It need not exist yet.
#[derive(Clone, Copy)]
pub struct RunFolder<'a> {
    pub progress: &'a Progress,
    pub(crate) config: &'a Config,
    pub(crate) model: &'a BaseModel,
    pub(crate) start_tracker: StartTracker,
}

/// A lock on a file. It ends with the process, however that ends.
pub struct Lock(#[expect(dead_code, reason = "held, not read")] File);

impl<'a> RunFolder<'a> {
    pub fn new(
        config: &'a Config,
        model: &'a BaseModel,
        progress: &'a Progress,
        start_tracker: StartTracker,
    ) -> Self {
        Self { progress, config, model, start_tracker }
    }

    pub fn dir(&self) -> &'a Path {
        &self.config.run.dir
    }

    pub fn seed(&self) -> u64 {
        self.config.run.seed
    }
}

impl RunFolder<'_> {
    /// [`JsonLog::open`], with a warning of any torn lines.
    pub fn open_log(&self, path: &Path) -> Result<JsonLog> {
        let log = JsonLog::open(path)?;
        log.warning().into_iter().for_each(|text| self.progress.warn(text));
        Ok(log)
    }

    pub fn lock(&self, doing: &str) -> Result<Lock> {
        let folder = self.dir();
        self.try_lock(folder, doing)?.ok_or_else(|| {
            let message = format!("another process is {doing} in {}", folder.display());
            bad_input(message, "wait for it, or change `run.dir`")
        })
    }

    /// `None` if another process has the lock. The folder is made if it does not exist.
    pub fn try_lock(&self, folder: &Path, doing: &str) -> Result<Option<Lock>> {
        let file = fs::create_dir_all(folder)
            .and_then(|()| File::create(folder.join(format!(".{doing}.lock"))));
        let file = file.map_err(|error| {
            bad_input(format!("cannot write to {}: {error}", folder.display()), "change `run.dir`")
        })?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(error)) => self.tolerate_unlocked(&error)?,
            Ok(()) => {}
        }
        Ok(Some(Lock(file)))
    }

    /// While this lock is held, training prunes no checkpoint that has no complete result.
    pub fn watch(&self) -> Result<Lock> {
        let run = self.dir();
        let file = fs::create_dir_all(run).and_then(|()| File::create(run.join(WATCHING)));
        let file = file.with_context(|| format!("cannot write to {}", run.display()))?;
        if let Err(error) = file.lock_shared() {
            self.tolerate_unlocked(&error)?;
        }
        Ok(Lock(file))
    }

    /// Some network filesystems have no locks.
    fn tolerate_unlocked(&self, error: &io::Error) -> Result<()> {
        let finding = format!("cannot lock {}: {error}", self.dir().display());
        if !self.config.run.allow_unlocked {
            let hint = "move `run.dir` to a filesystem with locks, or set `run.allow_unlocked` and \
                run one command on it at a time";
            return Err(bad_input(finding, hint));
        }
        self.progress.warn_once(finding);
        Ok(())
    }

    pub(crate) fn awaits_a_watcher(&self, checkpoint: &str) -> bool {
        let file = File::options().write(true).open(self.dir().join(WATCHING));
        file.is_ok_and(|file| matches!(file.try_lock(), Err(TryLockError::WouldBlock)))
            && !read_versioned(&self.results_of(checkpoint).join(RESULT))
                .is_ok_and(|result: Value| result["complete"] != false)
    }

    /// The ids of the tasks that a stage holds out. `None` if it has recorded none, as earlier
    /// releases did not.
    pub fn held_out_ids(&self, stage: &str) -> Result<Option<HashSet<String>>> {
        let path = self.dir().join(stage).join(HELD_OUT);
        path.exists().then(|| read_versioned(&path)).transpose()
    }

    /// The name of each checkpoint in the order of training, with the time of its writing.
    pub fn checkpoints(&self) -> Vec<(String, Option<SystemTime>)> {
        let of_stage = |stage| {
            checkpoints(&self.dir().join(stage)).into_iter().map(move |(step, path)| {
                let state = fs::metadata(path.join("state.json"));
                (name_of(stage, step), state.and_then(|file| file.modified()).ok())
            })
        };
        STAGES.into_iter().flat_map(of_stage).collect()
    }

    /// The stage and step that one of the run's own checkpoints stands for.
    pub fn place_of<'a>(&self, checkpoint: &'a str) -> Option<(&'a str, u64)> {
        match checkpoint.split_once("/step-") {
            _ if !is_name(checkpoint) => None,
            Some((stage, step)) => Some((stage, step.parse().ok()?)),
            None if checkpoint == "base" => Some((STAGES[0], 0)),
            None => Some((checkpoint, checkpoints(&self.dir().join(checkpoint)).pop()?.0)),
        }
    }
}
