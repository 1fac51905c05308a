//! Scores a run's checkpoints from a second process, while the run is still training.
//!
//! The two processes share only the run folder. A checkpoint appears there atomically, and lock files
//! say who is watching and who is scoring which checkpoint.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use arc_runfolder::RunFolder;

use super::evaluator::{EvalStatus, Evaluator, check_complete};
use super::report::Evaluation;
use crate::job::Job;

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How often a checkpoint is evaluated in all, while some of its episodes keep failing.
const MAX_TRIES: usize = 3;
/// The least time between two such tries. Other checkpoints are scored in the meantime.
const RETRY_DELAY: Duration = Duration::from_secs(5);

/// A checkpoint's name, and the time at which it was written. The name alone would not identify it,
/// because a stage that is deleted and trained anew uses the same names again.
type CheckpointId = (String, Option<SystemTime>);

struct CheckpointWatcher<'a> {
    evaluator: Evaluator<'a>,
    /// The checkpoints that the user named. They are scored before the run's own.
    named: &'a [String],
    /// The checkpoints that need no further try.
    finished: HashSet<CheckpointId>,
    last_finished_at: Instant,
    /// The checkpoints whose latest evaluation lacked episodes, by name.
    incomplete: BTreeMap<String, Tries>,
}

struct Tries {
    count: usize,
    last_at: Instant,
}

/// Scores the checkpoints named in `first`, and then each checkpoint of the run that has no such
/// result yet. Returns after RL's last step, or once no checkpoint has appeared for `patience`.
pub fn watch(
    job: &Job,
    first: &[String],
    patience: Option<Duration>,
    take: impl FnMut(Evaluation) -> Result<()>,
) -> Result<()> {
    let run = job.run_folder();
    let named = first.iter().map(|name| run.resolve(name)).collect::<Result<Vec<_>>>()?;
    run.logged("eval", || {
        let evaluator = Evaluator::new(job)?;
        let _lock = run.watch()?;
        run.progress.note(format!("watching {}", run.dir().display()));

        let mut watcher = CheckpointWatcher {
            evaluator,
            named: &named,
            finished: HashSet::new(),
            last_finished_at: Instant::now(),
            incomplete: BTreeMap::new(),
        };
        watcher.poll(patience, take)
    })
}

impl CheckpointWatcher<'_> {
    fn poll(
        &mut self,
        patience: Option<Duration>,
        mut take: impl FnMut(Evaluation) -> Result<()>,
    ) -> Result<()> {
        let run = self.evaluator.run;
        loop {
            let found = run.checkpoints();
            let is_training_over = found.last().is_some_and(|(name, _)| is_last_rl_step(run, name));

            let mut has_pending = false;
            let named = self.named.iter().map(|name| (name.clone(), None));
            for checkpoint in named.chain(found) {
                if self.finished.contains(&checkpoint) {
                    continue;
                }
                if self.try_to_finish(&checkpoint.0, &mut take)? {
                    self.finished.insert(checkpoint);
                    self.last_finished_at = Instant::now();
                } else {
                    has_pending = true;
                }
            }

            let idle_time = self.last_finished_at.elapsed();
            let is_out_of_patience =
                patience.is_some_and(|limit| idle_time > limit + POLL_INTERVAL);
            if !has_pending && (is_training_over || is_out_of_patience) {
                let incomplete: Vec<String> = self.incomplete.keys().cloned().collect();
                return check_complete(&incomplete);
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    /// Evaluates a checkpoint, unless its next try is not due. Returns false if the checkpoint must
    /// be looked at again later.
    fn try_to_finish(
        &mut self,
        name: &String,
        take: &mut impl FnMut(Evaluation) -> Result<()>,
    ) -> Result<bool> {
        if self.incomplete.get(name).is_some_and(|tries| tries.last_at.elapsed() < RETRY_DELAY) {
            return Ok(false);
        }

        let run = self.evaluator.run;
        let is_complete = match self.evaluator.evaluate(name) {
            Ok(EvalStatus::New(evaluation)) => {
                let is_complete = evaluation.complete;
                take(evaluation)?;
                is_complete
            }
            Ok(EvalStatus::AlreadyStored(evaluation)) => evaluation.complete,
            Ok(EvalStatus::Busy) => return Ok(false),
            // Training deletes old checkpoints, and may have deleted this one since it was listed.
            Err(_) if !self.named.contains(name) && run.find_adapter(name).is_err() => {
                run.progress.note(format!("{name} has been pruned"));
                true
            }
            Err(error) => return Err(error),
        };

        let earlier_tries = self.incomplete.remove(name).map_or(0, |tries| tries.count);
        if is_complete {
            return Ok(true);
        }
        let count = earlier_tries + 1;
        self.incomplete.insert(name.clone(), Tries { count, last_at: Instant::now() });
        Ok(count >= MAX_TRIES)
    }
}

fn is_last_rl_step(run: RunFolder, checkpoint: &str) -> bool {
    let Some((stage, step)) = run.place_of(checkpoint) else { return false };
    stage == "rl" && run.planned_rl_steps().is_some_and(|last_step| step >= last_step)
}
