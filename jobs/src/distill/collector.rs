//! Stores the episodes of a distillation, and knows which attempts are still to be made.
//!
//! Each attempt ends as one line. An episode that the grader confirms is a *trace*, and goes into
//! `distill.out`. Any other episode is a *miss*, and goes into a second file. Both files are read
//! again on opening, so after a crash no finished attempt is lost and none is made twice.

use std::collections::{HashMap, HashSet};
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

pub(super) struct TraceCollector {
    goal: CollectionGoal,
    traces: JsonLog,
    misses: JsonLog,
    /// By task id.
    histories: HashMap<String, TaskHistory>,
    /// The number of episodes that this process could not play.
    failed: usize,
}

/// What is to be collected.
pub(super) struct CollectionGoal {
    pub(super) task_ids: Vec<String>,
    /// The most attempts at one task.
    pub(super) attempts: u64,
    /// A task gets no further attempt once it has this many traces.
    pub(super) traces_per_task: usize,
    /// With a lower reward, even an episode that solves its task is a miss.
    pub(super) min_reward: Option<f64>,
    pub(super) run_seed: u64,
    /// The fingerprint of the teacher and its budget. Another player's lines do not count as
    /// attempts, though its traces count as traces.
    pub(super) player: String,
    /// The record of the harness. A file with traces of another harness is refused.
    pub(super) harness: Value,
    /// Added to the metadata of every line, such as the name of the `teacher`.
    pub(super) metadata: Map<String, Value>,
    /// Also added if the episode's answer was forced.
    pub(super) forced_metadata: Map<String, Value>,
}

#[derive(Default)]
struct TaskHistory {
    /// The number of the task's traces, by any player.
    traces: usize,
    /// The present player's attempts, by their numbers.
    attempts: HashMap<u64, AttemptResult>,
}

#[derive(Clone, Copy)]
enum AttemptResult {
    Trace,
    Miss(Ending),
}

/// What a distillation has produced for its tasks. All counts but `failed` include earlier calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Yield {
    pub traces: usize,
    /// The tasks that have at least one trace.
    pub solved: usize,
    /// The attempts that have been made.
    pub episodes: usize,
    /// The attempts whose answer was wrong, or earned less than `distill.min_reward`.
    pub wrong: usize,
    /// The attempts that did not finish within the episode's budget.
    pub unfinished: usize,
    /// The episodes that could not be played, for example because a server failed. Running the
    /// command again plays them.
    pub failed: usize,
}

impl TraceCollector {
    /// Opens both files for appending, and reads the attempts that they hold.
    pub(super) fn open(goal: CollectionGoal, traces: &Path, misses: &Path) -> Result<Self> {
        let mut collector = Self {
            goal,
            traces: JsonLog::open(traces)?,
            misses: JsonLog::open(misses)?,
            histories: HashMap::new(),
            failed: 0,
        };
        for (path, holds_traces) in [(traces, true), (misses, false)] {
            collector.read_history(path, holds_traces)?;
        }
        Ok(collector)
    }

    fn read_history(&mut self, path: &Path, holds_traces: bool) -> Result<()> {
        for record in read_records(path)? {
            let refuse = |cause: String| {
                let message = format!("{}: cannot add to this file: {cause}", record.place);
                bad_input(message, "remove it, or change `distill.out` or `run.dir`")
            };
            let not_ours = || refuse("`distill` did not write it".to_owned());

            let line = record.parse_strict().map_err(refuse)?;
            let task_id = line["task_id"].as_str().ok_or_else(not_ours)?;
            let attempt = line["attempt_number"].as_u64().ok_or_else(not_ours)?;
            if holds_traces
                && let Some(difference) = harness_difference(&line["harness"], &self.goal.harness)
            {
                return Err(refuse(format!("the harness differs: {difference}")));
            }

            let history = self.histories.entry(task_id.to_owned()).or_default();
            history.traces += usize::from(holds_traces);
            if line["player"] == self.goal.player {
                // Only the line of a miss has an `ending`.
                let ending = Ending::deserialize(&line["ending"]);
                let result = ending.map_or(AttemptResult::Trace, AttemptResult::Miss);
                history.attempts.insert(attempt, result);
            }
        }
        Ok(())
    }

    /// Says what had to be repaired when the files were opened, such as a line that was cut off.
    pub(super) fn warnings(&self) -> Vec<String> {
        [&self.traces, &self.misses].into_iter().filter_map(JsonLog::warning).collect()
    }

    /// The episodes with this attempt number that are still to be played. `builders` has the
    /// environment of each task, in the order of the goal's ids.
    pub(super) fn open_episodes<'t>(
        &self,
        attempt: u64,
        builders: &'t [Arc<dyn EnvBuilder + '_>],
    ) -> Vec<EpisodeSpec<'t>> {
        let mut specs = Vec::new();
        for (task_id, builder) in self.goal.task_ids.iter().zip(builders) {
            if self.needs_attempt(task_id, attempt) {
                specs.push(EpisodeSpec::new(&**builder, &[self.goal.run_seed, attempt]));
            }
        }
        specs
    }

    /// The sampling seeds of all episodes that may still have to be played.
    pub(super) fn open_seeds(&self) -> HashSet<u64> {
        let mut seeds = HashSet::new();
        for attempt in 0..self.goal.attempts {
            for task_id in &self.goal.task_ids {
                if self.needs_attempt(task_id, attempt) {
                    seeds.insert(episode_seed(task_id, &[self.goal.run_seed, attempt]));
                }
            }
        }
        seeds
    }

    fn needs_attempt(&self, task_id: &str, attempt: u64) -> bool {
        let Some(history) = self.histories.get(task_id) else { return true };
        history.traces < self.goal.traces_per_task && !history.attempts.contains_key(&attempt)
    }

    /// Stores an episode, and returns whether it is a trace. `None` is an episode that could not be
    /// played, which is only counted.
    pub(super) fn add(
        &mut self,
        task_id: &str,
        attempt: u64,
        episode: Option<Trajectory>,
    ) -> Result<bool> {
        let Some(episode) = episode else {
            self.failed += 1;
            return Ok(false);
        };
        let reward = episode.outcome.reward.unwrap_or(0.0);
        let is_trace = episode.outcome.is_solved()
            && !episode.ending.is_unfinished()
            && self.goal.min_reward.is_none_or(|min_reward| reward >= min_reward);

        let mut line = self.line_of(&episode, attempt, reward);
        let history = self.histories.entry(task_id.to_owned()).or_default();
        if is_trace {
            self.traces.append(&line)?;
            history.traces += 1;
            history.attempts.insert(attempt, AttemptResult::Trace);
        } else {
            let graded = episode.outcome.info.get("attempt");
            line["ending"] = serde_json::to_value(episode.ending)?;
            line["error"] = graded.map(|graded| graded["error"].clone()).into();
            self.misses.append_with_checksum(&line)?;
            history.attempts.insert(attempt, AttemptResult::Miss(episode.ending));
        }
        Ok(is_trace)
    }

    /// An episode in the format of a trace, with its metadata.
    fn line_of(&self, episode: &Trajectory, attempt: u64, reward: f64) -> Value {
        let mut conversation = episode.to_trace();
        let metadata = &mut conversation.metadata;
        metadata.insert("reward".to_owned(), reward.into());
        metadata.insert("attempt_number".to_owned(), attempt.into());
        metadata.insert("player".to_owned(), self.goal.player.clone().into());
        if let Some(passed) = episode.outcome.passed {
            metadata.insert("passed".to_owned(), passed.into());
        }
        if let Some(game) = episode.outcome.info.get(GAME_KEY) {
            metadata.insert(GAME_KEY.to_owned(), game.clone());
        }
        metadata.extend(self.goal.metadata.clone());
        if episode.last().is_forced {
            metadata.extend(self.goal.forced_metadata.clone());
        }
        to_record(&conversation)
    }

    /// Counts only the goal's tasks and attempt numbers, though the files may hold others.
    pub(super) fn tally(&self) -> Yield {
        let mut tally = Yield { failed: self.failed, ..Yield::default() };
        for history in self.goal.task_ids.iter().filter_map(|id| self.histories.get(id)) {
            tally.traces += history.traces;
            tally.solved += usize::from(history.traces > 0);
            for (&attempt, &result) in &history.attempts {
                if attempt < self.goal.attempts {
                    tally.count(result);
                }
            }
        }
        tally
    }
}

impl Yield {
    /// The attempts that became traces.
    pub fn confirmed(&self) -> usize {
        self.episodes - self.wrong - self.unfinished
    }

    fn count(&mut self, result: AttemptResult) {
        self.episodes += 1;
        if let AttemptResult::Miss(ending) = result {
            self.wrong += usize::from(ending == Ending::Answered);
            self.unfinished += usize::from(ending.is_unfinished());
        }
    }
}
