use std::collections::HashSet;
use std::path::Path;

use anyhow::Result;
use arc_files::{JsonLog, bad_input, read_records};
use arc_puzzles::Task;
use arc_rollout::{Ending, Environment, Game, Policy};
use arc_traces::to_record;
use serde::Serialize;

/// Collects a teacher's episodes that the grader confirms, into a file that it can resume.
pub struct Distillation<'a> {
    /// Where the teacher plays, on the student's budget.
    pub environment: Environment<'a>,
    /// Who plays.
    pub teacher: &'a dyn Policy,
    /// What the traces record as their `teacher`.
    pub teacher_name: &'a str,
    /// Seeds the episodes.
    pub seed: u64,
}

/// What became of each task.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Yield {
    /// Had a trace in the file already.
    pub earlier: usize,
    /// Solved now.
    pub solved: usize,
    /// Answered wrongly, or given up.
    pub unsolved: usize,
    /// Did not fit the episode's budget.
    pub out_of_tokens: usize,
    /// Lost to a failure of ours. Running again retries them.
    pub failed: usize,
}

impl Distillation<'_> {
    /// Plays each task that has no trace in `out` yet. `report` is called after every episode.
    pub fn run(&self, tasks: &[Task], out: &Path, mut report: impl FnMut(&Yield)) -> Result<Yield> {
        let mut log = JsonLog::open(out)?;
        let done = self.tasks_in(out)?;
        let open: Vec<&Task> = tasks.iter().filter(|task| !done.contains(&task.id)).collect();
        let games: Vec<Game> =
            open.iter().map(|task| Game::new(&task.id, &task.puzzle, &[self.seed])).collect();
        let mut tally = Yield { earlier: tasks.len() - games.len(), ..Yield::default() };
        self.environment.play_all(self.teacher, &games, |index, episode| {
            match episode {
                Ok(episode) if episode.attempt.reward(&open[index].answers) == 1.0 => {
                    let mut trace = episode.transcript.conversation;
                    trace.metadata.insert("reward".to_owned(), 1.0.into());
                    trace.metadata.insert("teacher".to_owned(), self.teacher_name.into());
                    log.append(&to_record(&trace))?;
                    tally.solved += 1;
                }
                Ok(episode) if episode.ending == Ending::Answered => tally.unsolved += 1,
                Ok(_) => tally.out_of_tokens += 1,
                Err(_) => tally.failed += 1,
            }
            report(&tally);
            Ok(())
        })?;
        Ok(tally)
    }

    fn tasks_in(&self, out: &Path) -> Result<HashSet<String>> {
        let mut done = HashSet::new();
        for record in read_records(out)? {
            let refuse = |cause: String| {
                let message = format!("{}: cannot add traces to this file: {cause}", record.place);
                bad_input(message, "remove it, or set `distill.out` to another")
            };
            let trace = record.parse().map_err(refuse)?;
            let (Some(id), true) = (trace["task_id"].as_str(), trace["harness"].is_object()) else {
                return Err(refuse("`distill` did not write it".to_owned()));
            };
            if let Some(difference) = self.environment.harness.difference(&trace["harness"]) {
                return Err(refuse(format!("the harness differs: {difference}")));
            }
            done.insert(id.to_owned());
        }
        Ok(done)
    }
}

impl Yield {
    /// The tasks that have been dealt with.
    pub fn total(&self) -> usize {
        self.earlier + self.solved + self.unsolved + self.out_of_tokens + self.failed
    }
}
