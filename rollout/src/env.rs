//! The interface between the episode loop and an environment, and the seeds of an episode.
//!
//! An environment sees only messages and tool calls. It knows nothing of weights or training.

use std::sync::Arc;

use anyhow::{Result, bail};
use arc_data::files::Fingerprint;
use arc_data::traces::{Conversation, ToolCall, ToolResult, Turn};
use arc_masking::ChatFormat;
use serde_json::Value;

use crate::hint::Hint;
use crate::segment::Segment;
use crate::trajectory::{Ending, Outcome, Trajectory};
use crate::wording::wording;

/// The environment of one episode. An `Err` is an infrastructure failure: the episode is played
/// again, and never rewarded.
pub trait Env {
    /// The opening messages, the schemas of the tools, and metadata for the episode's record.
    fn reset(&mut self) -> Result<Conversation>;

    /// Called before each turn of the agent.
    fn begin_turn(&mut self) {}

    /// PNG pictures of what the prompt describes, for a teacher that can see.
    fn prompt_pictures(&self) -> Result<Vec<Vec<u8>>> {
        Ok(Vec::new())
    }

    /// A PNG picture of the present state, if the state changes from turn to turn.
    fn state_picture(&self) -> Result<Option<Vec<u8>>> {
        Ok(None)
    }

    /// The next turn of the environment's built-in teacher, which must use nothing that a model
    /// could not see.
    fn teacher_turn(&mut self, _segment: &Segment) -> Result<Turn> {
        bail!("the search solves only puzzles and games")
    }

    /// Runs one tool call. A mistake of the model's is an `Ok` result that has `is_error` set.
    fn call(&mut self, call: &ToolCall) -> Result<ToolResult>;

    /// The user's reply to a turn without tool calls. `None` ends the episode.
    fn reply(&mut self, _text: &str) -> Result<Option<String>> {
        Ok(None)
    }

    /// Whether a call hands in an answer. Such a call does not count against the budget.
    fn is_submission(&self, _call: &ToolCall) -> bool {
        false
    }

    /// Whether the calls so far have ended the episode.
    fn is_done(&self) -> bool {
        false
    }

    /// The text that demands the answer. `limit` says whether tokens or tool calls are running out.
    fn last_turn(&self, _limit: Ending) -> String {
        wording("last turn").to_owned()
    }

    /// Computes the reward of the finished episode. `segments` is never empty.
    fn finish(self: Box<Self>, segments: &[Segment], ending: Ending) -> Result<Outcome>;
}

/// One task of a dataset, which makes an [`Env`] for each of its episodes.
pub trait EnvBuilder: Send + Sync {
    /// Unique within the dataset.
    fn id(&self) -> &str;

    fn build(&self, start: EnvStart) -> Box<dyn Env + '_>;

    /// Scores together the episodes of one group that [`Env::finish`] has left unscored, and returns
    /// their outcomes in order. An inner error means that one episode has no reward.
    fn score(&self, group: &[&Trajectory], _format: &ChatFormat) -> Result<Vec<Result<Outcome>>> {
        Ok(group.iter().map(|episode| Ok(episode.outcome.clone())).collect())
    }

    /// The task as it is stored beside its episodes.
    fn to_json(&self) -> Value;

    /// A random variation with the same id, for `rl.augment`.
    fn augmented(&self, _seed: u64) -> Result<Option<Arc<dyn EnvBuilder + '_>>> {
        Ok(None)
    }

    /// How many separate answers the task asks for, such as a puzzle's test outputs. Together they
    /// earn a reward of 1. Reward shaping is scaled to be worth less than one answer.
    fn answers(&self) -> usize {
        1
    }
}

/// What an environment is told of its episode.
#[derive(Clone, Copy, Debug, Default)]
pub struct EnvStart {
    /// The seed of this episode alone. The sampler uses the same seed.
    pub seed: u64,
    /// The seed that all episodes of a group share. It is for whatever must be equal in episodes whose
    /// rewards are compared, such as a random initial state.
    pub group_seed: u64,
    /// The number of RL steps before the step of this episode. It is 0 outside RL.
    pub step: u64,
}

/// An episode that is to be played: a task and its seeds.
#[derive(Clone, Copy)]
pub struct EpisodeSpec<'a> {
    pub task: &'a dyn EnvBuilder,
    pub start: EnvStart,
    /// Only RL's training episodes get one.
    pub hint: Hint<'a>,
}

impl<'a> EpisodeSpec<'a> {
    /// Derives the seeds from the task's id and `numbers`, such as the run's seed and a sample number.
    /// The group seed ignores the last number, in which the episodes of one group differ.
    pub fn new(task: &'a dyn EnvBuilder, numbers: &[u64]) -> Self {
        let group_numbers = &numbers[..numbers.len().saturating_sub(1)];
        let seed = episode_seed(task.id(), numbers);
        let group_seed = episode_seed(task.id(), group_numbers);
        Self { task, start: EnvStart { seed, group_seed, step: 0 }, hint: Hint::default() }
    }
}

/// A seed that depends on the task's id and on `numbers`, and not on the other tasks.
pub fn episode_seed(task_id: &str, numbers: &[u64]) -> u64 {
    let mut seed = Fingerprint::default();
    for number in numbers {
        seed.add(number.to_le_bytes());
    }
    seed.add(task_id).number()
}
