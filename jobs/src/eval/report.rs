//! What an evaluation reports. The fields are the keys of `eval --json` and `result.json`.

use std::collections::BTreeMap;

use arc_rewards::Estimate;
use arc_runfolder::Difference;
use arc_settings::Strategy;
use serde::Serialize;

#[derive(Clone, Debug, Serialize)]
pub struct Evaluation {
    /// Its name, as it was asked for.
    pub checkpoint: String,
    /// Over all entries of `eval.tasks`, without their copies.
    #[serde(flatten)]
    pub scores: Scores,
    /// Whether every episode of every set and strategy could be played.
    pub complete: bool,
    /// From the checkpoint that was scored before it, over the same tasks.
    pub versus: Option<Difference>,
    /// Over each entry, and over its copies.
    pub sets: Vec<SetScores>,
    pub(super) format_version: u64,
}

/// The scores on one entry of `eval.tasks`, or on its augmented copies.
#[derive(Clone, Debug, Serialize)]
pub struct SetScores {
    pub label: String,
    pub fingerprint: String,
    /// The cap on tool calls that they were played under.
    pub max_calls: Option<usize>,
    /// How many of them overlap a task that the adapter was trained on.
    pub trained_on: usize,
    #[serde(flatten)]
    pub scores: Scores,
    /// From the checkpoint that was scored before.
    pub versus: Option<Difference>,
    /// Of copies: from the same checkpoint on the originals.
    pub versus_originals: Option<Difference>,
    /// Of a single pass: from the personas. Otherwise from the other run, if there is one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub at_equal_tokens: Option<EqualTokens>,
    /// Those of `eval.strategies`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub strategies: Vec<StrategyScores>,
}

#[derive(Clone, Debug, Serialize)]
pub struct StrategyScores {
    pub strategy: Strategy,
    #[serde(flatten)]
    pub total: Spending,
    /// What it gives with at most 1, 2, 4 and so on episodes a task. The last is `total`.
    pub curve: Vec<Spending>,
    /// From the strategy before it.
    pub versus: Option<StrategyDifference>,
    /// Episodes lost to a failure of ours.
    pub failed: usize,
}

/// A strategy's official score, and its cost over all tasks. That includes test-time training.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Spending {
    pub max_episodes: usize,
    pub score: Option<f64>,
    pub score_interval: Option<[f64; 2]>,
    pub solved: usize,
    /// The tasks on which `submit.agreement` programs fit and agree.
    pub decided: usize,
    /// The tasks for which test-time training changed the adapter.
    pub tuned: usize,
    pub episodes: usize,
    /// With prompts and tool results.
    pub tokens: usize,
    pub written_tokens: usize,
    pub trained_tokens: usize,
}

/// Paired by task.
#[derive(Clone, Debug, Serialize)]
pub struct StrategyDifference {
    /// The one that is subtracted.
    pub strategy: Strategy,
    pub score: Estimate,
    /// The tasks whose score rose, and those where it fell.
    pub gained: usize,
    pub lost: usize,
}

/// A paired difference in pass@k, where whichever writes less gets as many episodes as come nearest
/// to the other's tokens in one. The pairs hold this set's figure, and then the other's.
#[derive(Clone, Debug, Serialize)]
pub struct EqualTokens {
    /// Whose pass@k is subtracted.
    pub checkpoint: String,
    /// At most `eval.samples`.
    pub k: [usize; 2],
    /// What so many episodes write, on average.
    pub tokens: [f64; 2],
    pub pass_at_k: Estimate,
}

/// Means over the tasks that have answers (`None` if there are none), and counts of episodes.
#[derive(Clone, Debug, Serialize)]
pub struct Scores {
    /// The official metric. A task without an attempt counts 0. A row counts if one of its first two
    /// episodes passes.
    pub score: Option<f64>,
    pub score_interval: Option<[f64; 2]>,
    /// The share that one episode gets right.
    pub pass_at_1: Option<f64>,
    pub pass_at_1_interval: Option<[f64; 2]>,
    /// For each power of two up to `eval.samples`, and for that number.
    pub pass_at_k: BTreeMap<usize, f64>,
    /// The mean, where rewards have a scale of their own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reward: Option<Estimate>,
    pub tasks: usize,
    pub without_answers: usize,
    /// Those whose every test output was matched by an official attempt.
    pub solved: usize,
    pub episodes: usize,
    /// Their mean length, in the student's tokens.
    pub episode_tokens: f64,
    pub tool_calls: f64,
    /// Those whose answer the budget had to demand.
    pub forced: usize,
    /// Those whose program fits the training pairs and is still wrong.
    pub fits_but_wrong: usize,
    pub out_of_tokens: usize,
    /// Those that called a tool after `episode.max_calls`.
    pub out_of_calls: usize,
    /// Those whose prompt left no room for an answer. They score 0.
    pub prompt_too_long: usize,
    /// Episodes lost to a failure of ours. pass@k leaves them out, and running again plays them.
    pub failed: usize,
}
