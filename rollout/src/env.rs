//! What a kind of task implements to be played and trained on. It knows no tokens or weights.

use std::any::Any;

use anyhow::Result;
use arc_files::Fingerprint;
use arc_traces::{Conversation, ToolCall, ToolResult};
use serde_json::Value;

use crate::trajectory::{Ending, Outcome};

/// The environment of one episode. An `Err` is an infrastructure failure: the episode is played
/// again, and never rewarded.
pub trait Env {
    /// The opening messages, the schemas of the tools, and metadata for the episode's record.
    fn reset(&mut self) -> Result<Conversation>;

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

    /// Asks for the answer, as the episode is about to end in that way.
    fn last_turn(&self, _limit: Ending) -> String {
        "Your budget is nearly spent: give your final answer now.".to_owned()
    }

    /// The reward, from the conversation of the last segment.
    fn finish(self: Box<Self>, conversation: &Conversation, ending: Ending) -> Result<Outcome>;
}

/// One task of a dataset, which makes an [`Env`] for each of its episodes.
pub trait EnvBuilder: Send + Sync {
    /// Unique within the dataset.
    fn id(&self) -> &str;

    /// `seed` decides all that is random in the environment.
    fn build(&self, seed: u64) -> Box<dyn Env + '_>;

    /// What is stored of the task beside its episodes.
    fn to_json(&self) -> Value;

    /// The task without its answers, for a policy that needs more of it than the prompt's text.
    fn input(&self) -> &dyn Any {
        &()
    }

    /// A random variation with the same id, for `rl.augment`.
    fn augmented(&self, _seed: u64) -> Option<Box<dyn EnvBuilder + '_>> {
        None
    }

    /// How many answers share a reward of 1. Shaping is worth less than one of them.
    fn answers(&self) -> usize {
        1
    }
}

#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct EpisodeSpec<'a> {
    pub task: &'a dyn EnvBuilder,
    /// Decides what is sampled, and seeds the environment.
    pub seed: u64,
}

impl<'a> EpisodeSpec<'a> {
    pub fn new(task: &'a dyn EnvBuilder, numbers: &[u64]) -> Self {
        Self { task, seed: episode_seed(task.id(), numbers) }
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
