//! The file locks by which the processes that share a run folder keep out of each other's way.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use arc_data::files::bad_input;
use serde_json::Value;

use crate::folder::RunFolder;
use crate::layout::{RESULT, read_versioned};

/// In the run folder. A watcher, which evaluates checkpoints as they appear, holds a shared lock on
/// this file.
const WATCHING: &str = ".watching.lock";

/// A lock on a file. It is released when it is dropped, or when the process ends in any way.
pub struct Lock(#[expect(dead_code, reason = "held, not read")] File);

impl RunFolder<'_> {
    /// Locks the run for an activity such as "training". Fails if another process has that lock.
    pub fn lock(&self, activity: &str) -> Result<Lock> {
        let folder = self.dir();
        self.try_lock(folder, activity)?.ok_or_else(|| {
            let message = format!("another process is {activity} in {}", folder.display());
            bad_input(message, "wait for it, or change `run.dir`")
        })
    }

    /// `None` if another process has the lock. The folder is made if it does not exist.
    pub fn try_lock(&self, folder: &Path, activity: &str) -> Result<Option<Lock>> {
        let file = create_lock_file(folder, &format!(".{activity}.lock")).map_err(|error| {
            bad_input(format!("cannot write to {}: {error}", folder.display()), "change `run.dir`")
        })?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(error)) => self.tolerate_unlocked(&error)?,
        }
        Ok(Some(Lock(file)))
    }

    /// Locks and returns a checkpoint's folder under `parent`, such as `play/rl-step-000020`. The
    /// folder has the same name as the checkpoint's folder of evaluation results.
    pub fn lock_beside_results(
        &self,
        parent: &str,
        checkpoint: &str,
        activity: &str,
    ) -> Result<(PathBuf, Lock)> {
        let results = self.results_of(checkpoint);
        let folder = self.dir().join(parent).join(results.file_name().unwrap_or_default());

        let Some(lock) = self.try_lock(&folder, activity)? else {
            let message = format!("another process is {activity} with {checkpoint}");
            return Err(bad_input(message, "wait for it"));
        };
        Ok((folder, lock))
    }

    /// Registers a watcher. While this lock is held, training prunes only those checkpoints whose
    /// evaluation is complete.
    pub fn watch(&self) -> Result<Lock> {
        let file = create_lock_file(self.dir(), WATCHING)
            .with_context(|| format!("cannot write to {}", self.dir().display()))?;
        if let Err(error) = file.lock_shared() {
            self.tolerate_unlocked(&error)?;
        }
        Ok(Lock(file))
    }

    /// Whether a watcher is running, and has yet to finish evaluating `checkpoint`.
    pub(crate) fn awaits_a_watcher(&self, checkpoint: &str) -> bool {
        if !self.is_watched() {
            return false;
        }
        let result = read_versioned::<Value>(&self.results_of(checkpoint).join(RESULT));
        let is_evaluated = result.is_ok_and(|result| result["complete"] != false);
        !is_evaluated
    }

    fn is_watched(&self) -> bool {
        let file = File::options().write(true).open(self.dir().join(WATCHING));
        file.is_ok_and(|file| matches!(file.try_lock(), Err(TryLockError::WouldBlock)))
    }

    /// Some network filesystems have no locks. That is an error, unless the config allows it.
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
}

fn create_lock_file(folder: &Path, name: &str) -> io::Result<File> {
    fs::create_dir_all(folder)?;
    File::create(folder.join(name))
}
