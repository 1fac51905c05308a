//! Collects a teacher's episodes that the grader confirms. Each attempt ends as one line, in the
//! file of traces or in that of misses, so after any crash none is lost and none is made twice.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use arc_data::files::{JsonLog, bad_input, read_records};
use arc_data::traces::to_record;
use arc_envs::games::GAME_KEY;
use arc_envs::puzzles::harness_difference;
use arc_rollout::{Ending, EnvBuilder, EpisodeSpec, Trajectory, episode_seed};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// What is to be collected, and what has been.
pub(super) struct TraceCollector {
    plan: Collection,
    traces: JsonLog,
    misses: JsonLog,
    /// By task id.
    histories: HashMap<String, History>,
    failed: usize,
}

#[derive(Default)]
pub(super) struct Collection {
    pub task_ids: Vec<String>,
    pub attempts: u64,
    /// A task is done once it has so many traces.
    pub traces_per_task: usize,
    /// Below this, even a solution is a miss.
    pub min_reward: Option<f64>,
    pub seed: u64,
    /// Identifies the teacher and its budget. Misses under another id do not count as attempts.
    pub player: String,
    /// The record of the harness. Traces of another cannot be added to.
    pub harness: Value,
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

impl TraceCollector {
    pub(super) fn open(plan: Collection, traces: &Path, misses: &Path) -> Result<Self> {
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
                    harness_difference(&line["harness"], &plan.harness).filter(|_| are_traces)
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
    pub(super) fn warnings(&self) -> Vec<String> {
        [&self.traces, &self.misses].into_iter().filter_map(JsonLog::warning).collect()
    }

    /// The places of the tasks that still lack that attempt.
    pub(super) fn open_tasks(&self, attempt: u64) -> Vec<usize> {
        let is_done = |history: &History| {
            history.traces >= self.plan.traces_per_task || history.attempts.contains_key(&attempt)
        };
        let ids = &self.plan.task_ids;
        (0..ids.len())
            .filter(|&place| !self.histories.get(&ids[place]).is_some_and(is_done))
            .collect()
    }

    /// That of the episode which is that attempt at the task in that place.
    pub(super) fn seed(&self, place: usize, attempt: u64) -> u64 {
        episode_seed(&self.plan.task_ids[place], &[self.plan.seed, attempt])
    }

    /// Those that are missing of that attempt. `tasks` are in the order of the plan's ids.
    pub(super) fn open_episodes<'t>(
        &self,
        attempt: u64,
        tasks: &'t [Arc<dyn EnvBuilder + '_>],
    ) -> Vec<EpisodeSpec<'t>> {
        let spec = |place: usize| EpisodeSpec::new(&*tasks[place], &[self.plan.seed, attempt]);
        self.open_tasks(attempt).into_iter().map(spec).collect()
    }

    /// Takes one of them, or `None` if it failed through a fault of ours. True if it is a trace.
    pub(super) fn add(
        &mut self,
        task_id: &str,
        attempt: u64,
        episode: Option<Trajectory>,
    ) -> Result<bool> {
        self.failed += usize::from(episode.is_none());
        episode.map_or(Ok(false), |episode| Ok(self.store(task_id, attempt, episode)?.is_none()))
    }

    /// Over the plan's tasks and attempts.
    pub(super) fn tally(&self) -> Yield {
        let mut tally = Yield { failed: self.failed, ..Yield::default() };
        for history in self.plan.task_ids.iter().filter_map(|id| self.histories.get(id)) {
            tally.traces += history.traces;
            tally.solved += usize::from(history.traces > 0);
            let planned =
                history.attempts.iter().filter(|(attempt, _)| **attempt < self.plan.attempts);
            planned.for_each(|(_, ending)| tally.count(*ending));
        }
        tally
    }

    /// Returns how a miss ended.
    fn store(
        &mut self,
        task_id: &str,
        attempt: u64,
        episode: Trajectory,
    ) -> Result<Option<Ending>> {
        let reward = episode.outcome.reward.unwrap_or(0.0);
        let mut conversation = episode.to_trace();
        let own = [
            ("reward", reward.into()),
            ("attempt_number", attempt.into()),
            ("player", self.plan.player.clone().into()),
        ];
        conversation.metadata.extend(own.map(|(key, value)| (key.to_owned(), value)));
        conversation
            .metadata
            .extend(episode.outcome.passed.map(|passed| ("passed".to_owned(), passed.into())));
        let game = episode.outcome.info.get(GAME_KEY).cloned();
        conversation.metadata.extend(game.map(|game| (GAME_KEY.to_owned(), game)));
        conversation.metadata.extend(self.plan.metadata.clone());
        if episode.last().is_forced {
            conversation.metadata.extend(self.plan.if_forced.clone());
        }
        let is_trace = episode.outcome.is_solved()
            && !episode.ending.is_unfinished()
            && self.plan.min_reward.is_none_or(|least| reward >= least);
        let (mut line, miss) = (to_record(&conversation), (!is_trace).then_some(episode.ending));
        let history = self.histories.entry(task_id.to_owned()).or_default();
        if let Some(ending) = miss {
            let error = episode.outcome.info.get("attempt").map(|attempt| attempt["error"].clone());
            (line["ending"], line["error"]) = (serde_json::to_value(ending)?, error.into());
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
