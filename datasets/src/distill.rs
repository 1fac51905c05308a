//! Collects a teacher's episodes that the grader confirms. Each attempt ends as one line, in the
//! file of traces or in that of misses, so after any crash none is lost and none is made twice.

use std::collections::HashMap;
use std::path::Path;

use anyhow::Result;
use arc_files::{JsonLog, bad_input, read_records};
use arc_puzzles::Task;
use arc_rollout::{
    Ending, EpisodeSpec, Harness, Policy, PuzzleRunner, SeededPuzzle, Trajectory, attempt_of,
};
use arc_traces::to_record;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// What is to be collected, and what has been.
pub struct Distillation<'a> {
    plan: Attempts<'a>,
    traces: JsonLog,
    misses: JsonLog,
    /// By task id.
    histories: HashMap<String, History>,
    failed: usize,
}

pub struct Attempts<'a> {
    pub tasks: &'a [Task],
    pub attempts: u64,
    /// A task is done once it has so many traces.
    pub traces_per_task: usize,
    pub seed: u64,
    /// Identifies the teacher and its budget. Misses under another id do not count as attempts.
    pub player: String,
    /// What each line records, such as `teacher`.
    pub metadata: Map<String, Value>,
    /// What the line of a forced answer records too.
    pub if_forced: Map<String, Value>,
}

#[derive(Default)]
struct History {
    traces: usize,
    /// By number. `None` is a trace.
    attempts: HashMap<u64, Option<Ending>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Yield {
    /// The traces of these tasks, earlier ones too.
    pub traces: usize,
    /// The tasks that have one.
    pub solved: usize,
    /// The attempts that have been made, earlier ones too.
    pub episodes: usize,
    pub wrong: usize,
    /// Those that did not fit the episode's budget.
    pub unfinished: usize,
    /// Episodes lost to a failure of ours. Running again plays them.
    pub failed: usize,
}

impl<'a> Distillation<'a> {
    pub fn open(
        plan: Attempts<'a>,
        harness: Harness,
        traces: &Path,
        misses: &Path,
    ) -> Result<Self> {
        let logs = (JsonLog::open(traces)?, JsonLog::open(misses)?);
        let mut histories: HashMap<String, History> = HashMap::new();
        for (path, are_traces) in [(traces, true), (misses, false)] {
            for record in read_records(path)? {
                let refuse = |cause: String| {
                    let message = format!("{}: cannot add to this file: {cause}", record.place);
                    bad_input(message, "remove it, or change `distill.out` or `run.dir`")
                };
                let line = record.parse_strict().map_err(refuse)?;
                let (Some(id), Some(attempt)) =
                    (line["task_id"].as_str(), line["attempt_number"].as_u64())
                else {
                    return Err(refuse("`distill` did not write it".to_owned()));
                };
                if let Some(difference) =
                    harness.difference(&line["harness"]).filter(|_| are_traces)
                {
                    return Err(refuse(format!("the harness differs: {difference}")));
                }
                let history = histories.entry(id.to_owned()).or_default();
                history.traces += usize::from(are_traces);
                if line["player"] == plan.player {
                    history.attempts.insert(attempt, Ending::deserialize(&line["ending"]).ok());
                }
            }
        }
        Ok(Self { plan, traces: logs.0, misses: logs.1, histories, failed: 0 })
    }

    /// What opening its files had to repair.
    pub fn warnings(&self) -> Vec<String> {
        [&self.traces, &self.misses].into_iter().filter_map(JsonLog::warning).collect()
    }

    /// The episodes of that attempt which are still to be played, with their tasks.
    pub fn open_games(&self, attempt: u64) -> Vec<(&'a Task, SeededPuzzle<'a>)> {
        let is_open = |task: &&Task| {
            let is_done = |history: &History| {
                history.traces >= self.plan.traces_per_task
                    || history.attempts.contains_key(&attempt)
            };
            !self.histories.get(&task.id).is_some_and(is_done)
        };
        let open = self.plan.tasks.iter().filter(is_open);
        open.map(|task| (task, self.game(task, attempt))).collect()
    }

    /// The episode that is that attempt at a task.
    pub fn game(&self, task: &'a Task, attempt: u64) -> SeededPuzzle<'a> {
        SeededPuzzle::new(&task.id, &task.puzzle, &[self.plan.seed, attempt])
    }

    /// Plays the open episodes of that attempt. `report` gets each one, its error if it failed, and
    /// the yield so far.
    pub fn play(
        &mut self,
        attempt: u64,
        runner: PuzzleRunner,
        teacher: &dyn Policy,
        mut report: impl FnMut(&SeededPuzzle, Option<anyhow::Error>, Yield),
    ) -> Result<()> {
        let (tasks, games): (Vec<&Task>, Vec<SeededPuzzle>) =
            self.open_games(attempt).into_iter().unzip();
        let mut tally = self.tally();
        let builders: Vec<_> = tasks.iter().map(|task| runner.task(*task)).collect();
        let numbers = [self.plan.seed, attempt];
        let episodes: Vec<_> =
            builders.iter().map(|task| EpisodeSpec::new(&**task, &numbers)).collect();
        let mut episode_loop = runner.episodes();
        episode_loop.has_succeeded = tally.episodes > 0;
        episode_loop.play_all(teacher, &episodes, |index, episode| {
            let failure = match episode {
                Ok(episode) => {
                    let ending = self.store(tasks[index], attempt, episode)?;
                    tally.traces += usize::from(ending.is_none());
                    tally.count(ending);
                    None
                }
                Err(error) => {
                    self.failed += 1;
                    Some(error)
                }
            };
            report(&games[index], failure, tally);
            Ok(())
        })
    }

    /// Over the plan's tasks and attempts.
    pub fn tally(&self) -> Yield {
        let mut tally = Yield { failed: self.failed, ..Yield::default() };
        for history in self.plan.tasks.iter().filter_map(|task| self.histories.get(&task.id)) {
            tally.traces += history.traces;
            tally.solved += usize::from(history.traces > 0);
            let planned =
                history.attempts.iter().filter(|(attempt, _)| **attempt < self.plan.attempts);
            planned.for_each(|(_, ending)| tally.count(*ending));
        }
        tally
    }

    /// Returns how a miss ended.
    fn store(&mut self, task: &Task, attempt: u64, episode: Trajectory) -> Result<Option<Ending>> {
        let reward = episode.outcome.reward.unwrap_or(0.0);
        let mut conversation = episode.last().conversation.clone();
        let own = [
            ("reward", reward.into()),
            ("attempt_number", attempt.into()),
            ("player", self.plan.player.clone().into()),
        ];
        conversation.metadata.extend(own.map(|(key, value)| (key.to_owned(), value)));
        conversation.metadata.extend(self.plan.metadata.clone());
        if episode.last().is_forced {
            conversation.metadata.extend(self.plan.if_forced.clone());
        }
        let (mut line, miss) = (to_record(&conversation), (reward < 1.0).then_some(episode.ending));
        let history = self.histories.entry(task.id.clone()).or_default();
        if let Some(ending) = miss {
            (line["ending"], line["error"]) =
                (serde_json::to_value(ending)?, attempt_of(&episode)?.error.into());
            self.misses.append_with_checksum(&line)?;
        } else {
            self.traces.append(&line)?;
            history.traces += 1;
        }
        history.attempts.insert(attempt, miss);
        Ok(miss)
    }
}

impl Yield {
    pub fn confirmed(&self) -> usize {
        self.episodes - self.wrong - self.unfinished
    }

    fn count(&mut self, miss: Option<Ending>) {
        self.episodes += 1;
        self.wrong += usize::from(miss == Some(Ending::Answered));
        self.unfinished += usize::from(miss.is_some_and(Ending::is_unfinished));
    }
}
