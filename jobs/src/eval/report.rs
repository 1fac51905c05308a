//! What an evaluation reports. The fields are the keys of `eval --json` and of `result.json`.
//!
//! An *original* set is an entry of `eval.tasks`. A *copy* has the same tasks, augmented or played
//! under other rules. The *baseline* is the other run if one is given, and otherwise the checkpoint
//! that was scored before.

use std::collections::BTreeMap;

use arc_rewards::Estimate;
use arc_runfolder::Difference;
use arc_settings::Strategy;
use serde::Serialize;

/// All the scores of one checkpoint.
#[derive(Clone, Debug, Serialize)]
pub struct Evaluation {
    /// The checkpoint's name, as it was asked for.
    pub checkpoint: String,
    /// The scores over all original sets together.
    #[serde(flatten)]
    pub scores: Scores,
    /// Whether every episode of every set and strategy could be played.
    pub complete: bool,
    /// The paired difference from the baseline, over all original sets.
    pub versus: Option<Difference>,
    /// The scores on each original set and on each copy.
    pub sets: Vec<SetScores>,
    pub(super) format_version: u64,
}

/// The scores on one original set or copy.
#[derive(Clone, Debug, Serialize)]
pub struct SetScores {
    pub label: String,
    /// Identifies the set's tasks, whatever their order.
    pub fingerprint: String,
    /// The cap on tool calls that the episodes were played under.
    pub max_calls: Option<usize>,
    /// The number of tasks that overlap a task which the adapter was trained on.
    pub trained_on: usize,
    #[serde(flatten)]
    pub scores: Scores,
    /// The paired difference from the baseline.
    pub versus: Option<Difference>,
    /// For a copy, the paired difference from the same checkpoint's scores on the original set.
    pub versus_originals: Option<Difference>,
    /// A single-pass copy is compared with its original, which has personas. Any other set is
    /// compared with the other run, if one is given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub at_equal_tokens: Option<EqualTokens>,
    /// The scores of each of `eval.strategies`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub strategies: Vec<StrategyScores>,
}

/// The scores of one strategy on one set.
#[derive(Clone, Debug, Serialize)]
pub struct StrategyScores {
    pub strategy: Strategy,
    #[serde(flatten)]
    pub total: Spending,
    /// The score and cost with at most 1, 2, 4 and so on episodes a task. The last point is `total`.
    pub curve: Vec<Spending>,
    /// The paired difference from the preceding strategy in `eval.strategies`.
    pub versus: Option<StrategyDifference>,
    /// The number of episodes that could not be played.
    pub failed: usize,
}

/// A strategy's official score, and its cost over all tasks. The cost includes test-time training.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Spending {
    /// The most episodes that one task may have.
    pub max_episodes: usize,
    pub score: Option<f64>,
    pub score_interval: Option<[f64; 2]>,
    /// The number of tasks with a full score.
    pub solved: usize,
    /// The number of tasks on which `submit.agreement` programs fit the training pairs and agree.
    pub decided: usize,
    /// The number of tasks for which test-time training changed the adapter.
    pub tuned: usize,
    pub episodes: usize,
    /// All tokens of the episodes, prompts and tool results included.
    pub tokens: usize,
    /// The tokens that the model wrote.
    pub written_tokens: usize,
    /// The tokens that test-time training was run on.
    pub trained_tokens: usize,
}

/// The difference between two strategies' scores, paired by task.
#[derive(Clone, Debug, Serialize)]
pub struct StrategyDifference {
    /// The strategy whose score is subtracted.
    pub strategy: Strategy,
    pub score: Estimate,
    /// The number of tasks whose score rose.
    pub gained: usize,
    /// The number of tasks whose score fell.
    pub lost: usize,
}

/// The paired difference in pass@k between two sides, at about the same number of written tokens.
///
/// The side that writes more gets one episode. The other side gets the number of episodes that comes
/// nearest to the same tokens. Each array holds this set's figure, and then the other side's.
#[derive(Clone, Debug, Serialize)]
pub struct EqualTokens {
    /// The checkpoint whose pass@k is subtracted.
    pub checkpoint: String,
    /// The number of episodes that each side gets, at most `eval.samples`.
    pub k: [usize; 2],
    /// The tokens that `k` episodes write, on average.
    pub tokens: [f64; 2],
    pub pass_at_k: Estimate,
}

/// Mean scores, and counts of tasks and episodes. The means are over the tasks that have answers,
/// and are `None` if no task has.
#[derive(Clone, Debug, Serialize)]
pub struct Scores {
    /// The official metric. A task without an attempt counts 0. A task that is not a puzzle counts 1
    /// if one of its first two episodes passes.
    pub score: Option<f64>,
    pub score_interval: Option<[f64; 2]>,
    /// The share that a single episode gets right.
    pub pass_at_1: Option<f64>,
    pub pass_at_1_interval: Option<[f64; 2]>,
    /// pass@k for each power of two up to `eval.samples`, and for `eval.samples` itself.
    pub pass_at_k: BTreeMap<usize, f64>,
    /// The mean reward, if rewards have a scale of their own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reward: Option<Estimate>,
    pub tasks: usize,
    /// The tasks that cannot be scored, because their answers are unknown.
    pub without_answers: usize,
    /// The tasks whose every test output was matched by an official attempt.
    pub solved: usize,
    pub episodes: usize,
    /// The mean length of an episode, in the student's tokens.
    pub episode_tokens: f64,
    /// The mean number of tool calls in an episode.
    pub tool_calls: f64,
    /// The episodes in which the model was told to answer, because its budget was running out.
    pub forced: usize,
    /// The episodes whose program fits the training pairs and is still wrong.
    pub fits_but_wrong: usize,
    /// The episodes that were cut off by the limit on tokens.
    pub out_of_tokens: usize,
    /// The episodes that called a tool after `episode.max_calls` calls.
    pub out_of_calls: usize,
    /// The episodes whose prompt left no room for an answer. They score 0.
    pub prompt_too_long: usize,
    /// The episodes that could not be played, for example because a server failed. pass@k leaves
    /// them out, and running the command again plays them.
    pub failed: usize,
}
