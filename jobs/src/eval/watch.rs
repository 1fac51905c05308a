//! Scores a live run's checkpoints from another process. The two share only the run folder: a
//! checkpoint appears there whole, and locks say who is watching and who is scoring what.

use std::collections::HashSet;
use std::fs::{self, File, TryLockError};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::{Evaluation, Evaluator, Outcome, RESULT, folder_of};
use crate::checkpoints::{STAGES, checkpoints, name_of};
use crate::job::Job;

/// Each watcher holds a shared lock on this file in the run folder.
const WATCHING: &str = ".watching.lock";
const BETWEEN_LOOKS: Duration = Duration::from_millis(500);

impl Job {
    /// Scores `first`, and then each checkpoint that no one has scored in this way. It returns
    /// after RL's last step, or once nothing has come for `patience`.
    pub fn watch(
        &self,
        first: &[String],
        patience: Option<Duration>,
        mut take: impl FnMut(Evaluation) -> Result<()>,
    ) -> Result<()> {
        let run = &self.config.run.dir;
        let mut evaluator = Evaluator::new(self)?;
        let watching = fs::create_dir_all(run).and_then(|()| File::create(run.join(WATCHING)));
        let watching = watching.with_context(|| format!("cannot write to {}", run.display()))?;
        if let Err(error) = watching.lock_shared() {
            self.progress.warn(format!(
                "cannot lock the run, so checkpoints may be pruned unscored: {error}"
            ));
        }
        self.progress.note(format!("watching {}", run.display()));

        let (mut done, mut last_work) = (HashSet::new(), Instant::now());
        loop {
            let found = STAGES.map(|stage| {
                checkpoints(&run.join(stage)).into_iter().map(move |each| (stage, each))
            });
            let found: Vec<_> = found.into_iter().flatten().collect();
            let is_over = found
                .last()
                .is_some_and(|(stage, (step, _))| *stage == "rl" && *step >= self.config.rl.steps);
            // A stage that is deleted and trained anew uses its names again.
            let stamped = |(stage, (step, path)): (&str, (u64, std::path::PathBuf))| {
                (
                    name_of(stage, step),
                    fs::metadata(path.join("state.json")).and_then(|data| data.modified()).ok(),
                )
            };
            let mut is_waiting = false;
            for checkpoint in
                first.iter().map(|name| (name.clone(), None)).chain(found.into_iter().map(stamped))
            {
                if done.contains(&checkpoint) {
                    continue;
                }
                let name = &checkpoint.0;
                match evaluator.evaluate(name) {
                    Ok(Outcome::New(evaluation)) => take(evaluation)?,
                    Ok(Outcome::Known(_)) => {}
                    Ok(Outcome::Busy) => {
                        is_waiting = true;
                        continue;
                    }
                    Err(_) if !first.contains(name) && self.find_adapter(name).is_err() => {
                        self.progress.note(format!("{name} has been pruned"));
                    }
                    Err(error) => return Err(error),
                }
                done.insert(checkpoint);
                last_work = Instant::now();
            }
            if !is_waiting
                && (is_over
                    || patience.is_some_and(|limit| last_work.elapsed() > limit + BETWEEN_LOOKS))
            {
                return Ok(());
            }
            std::thread::sleep(BETWEEN_LOOKS);
        }
    }
}

/// Whether someone watches the run and has yet to score this checkpoint, which must then stay.
pub(crate) fn awaits_a_watcher(run: &Path, checkpoint: &str) -> bool {
    let file = File::options().write(true).open(run.join(WATCHING));
    let is_watched =
        file.is_ok_and(|file| matches!(file.try_lock(), Err(TryLockError::WouldBlock)));
    is_watched && !folder_of(run, checkpoint).join(RESULT).exists()
}
