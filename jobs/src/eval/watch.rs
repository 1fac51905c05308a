//! Scores a live run's checkpoints from another process. The two share only the run folder: a
//! checkpoint appears there whole, and locks say who is watching and who is scoring what.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::evaluator::{Evaluator, Outcome};
use super::report::Evaluation;

const POLL_INTERVAL: Duration = Duration::from_millis(500);

impl Evaluator<'_> {
    pub(crate) fn watch(
        mut self,
        first: &[String],
        last_rl_step: u64,
        patience: Option<Duration>,
        mut take: impl FnMut(Evaluation) -> Result<()>,
    ) -> Result<()> {
        let (run, _lock) = (self.run, self.run.watch()?);
        run.progress.note(format!("watching {}", run.dir().display()));
        // By name and time, as a stage that is deleted and trained anew uses its names again.
        let (mut done, mut last_work) = (HashSet::new(), Instant::now());
        loop {
            let found = run.checkpoints();
            let newest = found.last().and_then(|(name, _)| run.place_of(name));
            let is_over = newest.is_some_and(|(stage, step)| stage == "rl" && step >= last_rl_step);
            let mut is_waiting = false;
            for checkpoint in first.iter().map(|name| (name.clone(), None)).chain(found) {
                if done.contains(&checkpoint) {
                    continue;
                }
                let name = &checkpoint.0;
                match self.evaluate(name) {
                    Ok(Outcome::New(evaluation)) => take(evaluation)?,
                    Ok(Outcome::Known(_)) => {}
                    Ok(Outcome::Busy) => {
                        is_waiting = true;
                        continue;
                    }
                    Err(_) if !first.contains(name) && run.find_adapter(name).is_err() => {
                        run.progress.note(format!("{name} has been pruned"));
                    }
                    Err(error) => return Err(error),
                }
                done.insert(checkpoint);
                last_work = Instant::now();
            }
            let is_idle = patience.is_some_and(|limit| last_work.elapsed() > limit + POLL_INTERVAL);
            if !is_waiting && (is_over || is_idle) {
                return Ok(());
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }
}
