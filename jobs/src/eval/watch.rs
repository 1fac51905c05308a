//! Scores a live run's checkpoints from another process. The two share only the run folder: a
//! checkpoint appears there whole, and locks say who is watching and who is scoring what.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::evaluator::{Evaluator, Outcome, check_complete};
use super::report::Evaluation;
use crate::job::Job;

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How often an evaluation that lacks episodes is taken up, and the pause before each later try.
const TRIES: usize = 3;
const BETWEEN_TRIES: Duration = Duration::from_secs(5);

/// Scores the checkpoints named in `first`, and then each of the run's that has not been scored in this
/// way. It returns after RL's last step, or once no checkpoint has come for `patience`.
pub fn watch(
    job: &Job,
    first: &[String],
    patience: Option<Duration>,
    take: impl FnMut(Evaluation) -> Result<()>,
) -> Result<()> {
    let run = job.run_folder();
    let first = first.iter().map(|name| run.resolve(name)).collect::<Result<Vec<_>>>()?;
    run.logged("eval", || Evaluator::new(job)?.watch(&first, patience, take))
}

impl Evaluator<'_> {
    fn watch(
        mut self,
        first: &[String],
        patience: Option<Duration>,
        mut take: impl FnMut(Evaluation) -> Result<()>,
    ) -> Result<()> {
        let (run, _lock) = (self.run, self.run.watch()?);
        run.progress.note(format!("watching {}", run.dir().display()));
        // By name and time, as a stage that is deleted and trained anew uses its names again.
        let (mut done, mut last_work) = (HashSet::new(), Instant::now());
        let mut incomplete = BTreeMap::<String, (usize, Instant)>::new();
        loop {
            let found = run.checkpoints();
            let newest = found.last().and_then(|(name, _)| run.place_of(name));
            let is_over = newest
                .zip(run.planned_rl_steps())
                .is_some_and(|((stage, step), last)| stage == "rl" && step >= last);
            let mut is_waiting = false;
            for checkpoint in first.iter().map(|name| (name.clone(), None)).chain(found) {
                if done.contains(&checkpoint) {
                    continue;
                }
                let name = &checkpoint.0;
                if incomplete.get(name).is_some_and(|(_, last)| last.elapsed() < BETWEEN_TRIES) {
                    is_waiting = true;
                    continue;
                }
                let is_complete = match self.evaluate(name) {
                    Ok(Outcome::New(evaluation)) => {
                        let is_complete = evaluation.complete;
                        take(evaluation)?;
                        is_complete
                    }
                    Ok(Outcome::Known(evaluation)) => evaluation.complete,
                    Ok(Outcome::Busy) => {
                        is_waiting = true;
                        continue;
                    }
                    Err(_) if !first.contains(name) && run.find_adapter(name).is_err() => {
                        run.progress.note(format!("{name} has been pruned"));
                        true
                    }
                    Err(error) => return Err(error),
                };
                let tries = 1 + incomplete.remove(name).map_or(0, |(tries, _)| tries);
                if !is_complete {
                    incomplete.insert(name.clone(), (tries, Instant::now()));
                    if tries < TRIES {
                        is_waiting = true;
                        continue;
                    }
                }
                done.insert(checkpoint);
                last_work = Instant::now();
            }
            let is_idle = patience.is_some_and(|limit| last_work.elapsed() > limit + POLL_INTERVAL);
            if !is_waiting && (is_over || is_idle) {
                return check_complete(&Vec::from_iter(incomplete.into_keys()));
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }
}
