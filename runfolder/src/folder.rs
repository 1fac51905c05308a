use std::collections::HashSet;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use arc_envs::{Content, EnvTask};
use arc_files::{JsonLog, bad_input, read_text};
use arc_puzzles::{Catalog, TaskIndex};
use arc_settings::Config;
use arc_setup::{BaseModel, Plugins, Progress, Setup};

use crate::layout::{
    RESULT, STAGES, TRAINED_ROWS, TRAINED_TASKS, checkpoints, is_name, name_of, read_versioned,
};

/// Names the run that was last trained from this working directory.
pub(crate) const LATEST: &str = "runs/.latest";
/// Each watcher holds a shared lock on this file in the run folder.
const WATCHING: &str = ".watching.lock";

/// The folder of a config's run. It need not exist yet.
#[derive(Clone, Copy)]
pub struct RunFolder<'a> {
    pub progress: &'a Progress,
    pub(crate) config: &'a Config,
    pub(crate) model: &'a BaseModel,
    pub(crate) plugins: Plugins,
}

/// A lock on a file. It ends with the process, however that ends.
pub struct Lock(#[expect(dead_code, reason = "held, not read")] File);

/// The resolved config of the run that was last trained from this working directory.
pub fn latest_config() -> Result<PathBuf> {
    let folder = read_text(Path::new(LATEST)).map_err(|_| {
        let hint = "name a config, or run `sft` first";
        bad_input("no run has been trained from this directory", hint)
    })?;
    Ok(Path::new(folder.trim_end_matches('\n')).join("config.toml"))
}

impl<'a> RunFolder<'a> {
    pub fn of(Setup { config, model, progress, plugins, .. }: &'a Setup) -> Self {
        Self { progress, config, model, plugins: *plugins }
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
            // Some network filesystems have no locks.
            Err(TryLockError::Error(error)) => {
                self.progress.warn(format!("cannot lock the run: {error}"));
            }
            Ok(()) => {}
        }
        Ok(Some(Lock(file)))
    }

    /// While this lock is held, training prunes no checkpoint that has no result.
    pub fn watch(&self) -> Result<Lock> {
        let run = self.dir();
        let file = fs::create_dir_all(run).and_then(|()| File::create(run.join(WATCHING)));
        let file = file.with_context(|| format!("cannot write to {}", run.display()))?;
        if let Err(error) = file.lock_shared() {
            let risk = "cannot lock the run, so checkpoints may be pruned unscored";
            self.progress.warn(format!("{risk}: {error}"));
        }
        Ok(Lock(file))
    }

    pub(crate) fn awaits_a_watcher(&self, checkpoint: &str) -> bool {
        let file = File::options().write(true).open(self.dir().join(WATCHING));
        file.is_ok_and(|file| matches!(file.try_lock(), Err(TryLockError::WouldBlock)))
            && !self.results_of(checkpoint).join(RESULT).exists()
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

    /// What the run has trained on, up to the stage that `checkpoint` belongs to.
    pub fn trained_on(&self, checkpoint: &str) -> Result<TrainedOn> {
        let stages = match checkpoint.split('/').next() {
            Some("base" | "teacher") => &[],
            Some("sft") => &STAGES[..1],
            _ => &STAGES[..],
        };
        let mut trained = TrainedOn::default();
        for stage in stages.iter().map(|stage| self.dir().join(stage)) {
            let (puzzles, rows) = (stage.join(TRAINED_TASKS), stage.join(TRAINED_ROWS));
            if puzzles.metadata().is_ok_and(|file| file.len() > 0) {
                let tasks = Catalog::default().problems(&puzzles.to_string_lossy())?;
                tasks.iter().for_each(|task| trained.puzzles.add(task));
            }
            if rows.exists() {
                trained.row_keys.extend(read_versioned::<Vec<String>>(&rows)?);
            }
        }
        Ok(trained)
    }
}

#[derive(Default)]
pub struct TrainedOn {
    puzzles: TaskIndex,
    row_keys: HashSet<String>,
}

impl TrainedOn {
    pub fn overlaps(&self, task: &EnvTask) -> bool {
        match &task.content {
            Content::Puzzle(puzzle) => self.puzzles.each_overlap(puzzle).next().is_some(),
            Content::Row(row) => self.row_keys.contains(&row.key()),
        }
    }
}
