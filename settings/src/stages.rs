//! The config sections of the stages: `[distill]`, `[sft]`, `[rl]`, `[iterate]` and `[eval]`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use arc_envs::TaskSource;
use arc_model::Truncation;
use arc_rewards::{Choice, Scaling};
use arc_trainer::{Clipping, Decay, Loss, Schedule};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

use crate::data::DataSource;
use crate::guidance::{HintSettings, OnPolicySettings};
use crate::submit::Strategy;

/// The `[distill]` section.
#[derive(Clone, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DistillSettings {
    /// The tasks that the teacher plays. Each entry is a dataset's name, a path, `{ source, label,
    /// ids, env }`, or `{ generate = { families, grades, count, max_side, seed } }`.
    #[schemars(with = "Vec<serde_json::Value>")]
    #[default(vec!["arc-agi-2/training".into()])]
    pub tasks: Vec<TaskSource>,
    /// The file that the traces are written to. The default is `traces.jsonl` in the run folder.
    pub out: Option<PathBuf>,
    /// The maximum number of episodes that the teacher plays for one task.
    #[default = 1]
    pub attempts: u64,
    /// The teacher stops playing a task once the task has this many traces.
    #[default = 1]
    pub traces_per_task: usize,
    /// The lowest reward at which an episode that solves its task is kept as a trace. Use it, for
    /// example, to drop slow wins of a game.
    pub min_reward: Option<f64>,
}

/// The `[sft]` section.
#[derive(Clone, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SftSettings {
    /// The training data. Each entry is a file or folder of traces in any supported format, or `{
    /// source, weight }`. The default is `distill.out`.
    #[schemars(with = "Vec<serde_json::Value>")]
    pub data: Vec<DataSource>,
    /// The adapter to continue training: `base` for a new adapter, or a checkpoint of another run.
    #[default = "base"]
    pub start_from: String,
    /// The number of passes over the data.
    #[default = 2.0]
    pub epochs: f64,
    /// The number of optimiser steps. If this is set, `epochs` is ignored.
    pub steps: Option<u64>,
    /// The global batch size: the number of samples in one optimiser step.
    #[default = 16]
    pub batch_size: usize,
    /// Exchange samples between neighbouring steps, so that each step divides evenly among this
    /// many ranks, or any divisor of this number. `batch_size` is then a step's mean size. At most
    /// half of `batch_size` ranks are balanced for. A stage keeps the value that it began with.
    pub balance_ranks: Option<usize>,
    /// The peak learning rate.
    #[default = 1e-4]
    pub learning_rate: f64,
    /// The warm-up ratio: the fraction of the steps over which the learning rate rises to its peak.
    #[default = 0.05]
    pub warmup: f64,
    /// The learning-rate schedule after the warm-up.
    #[default(Decay::Cosine)]
    pub decay: Decay,
    /// The number of steps between checkpoints.
    #[default = 100]
    pub checkpoint_every: u64,
    /// Save and evaluate a checkpoint at every multiple of this many steps, and after the last
    /// step. The evaluation follows `[eval]`, and runs on the stage's own GPUs.
    pub eval_every: Option<u64>,
    /// The fraction of the tasks whose traces are held out as a validation set. The validation loss
    /// is logged at each checkpoint.
    pub validation: f64,
    /// The maximum length of a trace. The default is `episode.max_tokens`.
    pub max_tokens: Option<usize>,
    /// What to do with a trace that is longer than `max_tokens`.
    pub too_long: TooLong,
    /// Drop each trace that duplicates an earlier trace.
    pub dedupe: bool,
    /// Also train on traces whose recorded `reward` is 0 or less, and on episodes from arc-train
    /// that were not entirely correct.
    pub keep_failed: bool,
    /// The maximum number of traces that are used for one task.
    pub max_per_task: Option<usize>,
    /// Stop at the first broken record. By default a broken record is reported and skipped.
    pub strict: bool,
    /// The field of a record that holds the messages. Set this if the field is not detected
    /// automatically.
    pub messages_field: Option<String>,
    /// New names for the tools in the traces, such as `{ run_code = "python" }`.
    pub rename_tools: BTreeMap<String, String>,
    /// Unknown fields that are safe to ignore. A record is left out if it has an unknown field that
    /// might be a loss mask, such as `loss_mask_v2`, unless the field is listed here.
    pub harmless_fields: Vec<String>,
    /// A Python function that converts records in a format of your own, named as `file.py:name` or
    /// `module:name`. It takes a record, and returns a list of chat messages, a record with
    /// `messages` and `tools`, or `None` to leave the record out.
    pub convert: Option<String>,
}

/// The values of `sft.too_long`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum TooLong {
    /// Drop the trace. A student that sees only the beginnings of traces never learns to answer.
    #[default]
    Drop,
    /// Truncate the trace after the last whole assistant turn that fits.
    Cut,
}

impl SftSettings {
    /// `balance_ranks`, within its limit. With fewer than two samples for each rank, balancing would
    /// sort the samples by length, and a token of a short trace would weigh far more than others.
    pub fn balanced_ranks(&self) -> Option<usize> {
        self.balance_ranks.map(|ranks| ranks.min(self.batch_size / 2)).filter(|&ranks| ranks > 1)
    }

    /// The number of steps and their learning rates, given the number of `samples` in one epoch.
    pub fn schedule(&self, samples: usize) -> Schedule {
        let Self { learning_rate, warmup, decay, .. } = *self;
        let steps_per_epoch = samples.div_ceil(self.batch_size) as f64;
        let steps = self.steps.unwrap_or((self.epochs * steps_per_epoch).ceil() as u64);
        Schedule { learning_rate, warmup, decay, steps }
    }
}

/// The `[rl]` section.
#[derive(Clone, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RlSettings {
    /// The training tasks, with entries as in `distill.tasks`. If any entry has a `weight`, groups
    /// are drawn from the entries in proportion to their weights. Otherwise all the tasks form one
    /// pool.
    #[schemars(with = "Vec<serde_json::Value>")]
    #[default(vec!["arc-agi-2/training".into()])]
    pub tasks: Vec<TaskSource>,
    /// The adapter to continue training: `sft`, `base` for a new adapter, or a folder.
    #[default = "sft"]
    pub start_from: String,
    /// The number of RL steps. Each step samples rollouts and then trains on them.
    #[default = 500]
    pub steps: u64,
    /// The number of episodes in a group, which TRL calls `num_generations`. A group's episodes
    /// play the same task, and their rewards are compared to get the advantages. Only `rl.distill`
    /// allows groups of one.
    #[default = 8]
    pub group_size: usize,
    /// The number of groups that each step aims to train on. Without `rl.distill`, only groups whose
    /// rewards differ are counted.
    #[default = 8]
    pub groups: usize,
    /// Dynamic sampling, as in DAPO: a group whose rewards are all equal is replaced by a new
    /// group. One step samples at most `refills` times `groups` replacements.
    #[default = 3]
    pub refills: usize,
    /// The number of optimiser updates in a step. The step's groups are split into this many
    /// mini-batches.
    #[default = 1]
    pub updates: usize,
    /// Advantage normalisation: the number that a group's advantages are divided by.
    pub scaling: Scaling,
    /// The peak learning rate.
    #[default = 1e-5]
    pub learning_rate: f64,
    /// The warm-up ratio: the fraction of the steps over which the learning rate rises to its peak.
    /// A warm-up matters because AdamW's first updates are its largest.
    #[default = 0.02]
    pub warmup: f64,
    /// The learning-rate schedule after the warm-up.
    #[default(Decay::None)]
    pub decay: Decay,
    /// The number of steps between checkpoints.
    #[default = 10]
    pub checkpoint_every: u64,
    /// Save and evaluate a checkpoint at every multiple of this many steps, and after the last
    /// step. The evaluation follows `[eval]`, and runs on the stage's own GPUs.
    pub eval_every: Option<u64>,
    /// The policy-gradient loss.
    pub loss: Loss,
    /// The clipping range of the policy ratio, and the cap for truncated importance sampling.
    pub clip: Clipping,
    /// Off-policy masking, which leaves tokens or episodes out of the loss when the trained policy
    /// has moved too far from the policy that sampled them.
    pub mask: MaskSettings,
    /// An adaptive entropy bonus, which acts only while the policy's entropy is below a target.
    pub entropy: EntropySettings,
    /// The coefficient of the KL penalty, which TRL calls `beta`. The reference policy is the
    /// adapter that RL started from.
    pub kl: f64,
    /// How to train on a truncated episode, meaning one that runs out of tokens or tool calls.
    #[default(Unfinished::Fail)]
    pub unfinished: Unfinished,
    /// A curriculum: draw a task more often if its earlier groups had differing rewards.
    #[default = true]
    pub prefer_mixed: bool,
    /// Data augmentation: each group plays a copy of its puzzle that is rotated, recoloured and
    /// reordered at random.
    pub augment: bool,
    /// The fraction of the tasks that are held out as a validation set. `distill` and `sft` leave
    /// them out too. They are played at each checkpoint, and decide which checkpoint is `best`.
    pub validation: f64,
    /// The number of episodes that are played for each held-out task.
    #[default = 2]
    pub validation_samples: usize,
    /// Early stopping: RL stops after this many consecutive steps that have no learning signal, or
    /// whose reward has collapsed.
    #[default = 3]
    pub patience: u64,
    /// The number of times that a collapsed run may roll back to its best checkpoint and halve its
    /// learning rate. After the last rollback, a collapse stops the run.
    pub rollbacks: usize,
    /// The limit on the training-inference mismatch. RL stops if the sampler's and the trainer's
    /// log-probabilities differ by more than this on average.
    #[default = 0.3]
    pub max_sampler_gap: f64,
    /// A control experiment: shuffle the rewards within each group. Any improvement that remains
    /// was not learnt from the reward.
    pub shuffle_rewards: bool,
    /// Reward shaping: a small reward of your own that never outweighs the exact match.
    /// `env.rewards` has no such cap.
    pub shaping: ShapingSettings,
    /// On-policy distillation: a teacher with the student's tokenizer scores each token that the
    /// student samples. Groups with equal rewards then teach too.
    pub distill: OnPolicySettings,
    /// Hints: the episodes of a task whose groups fail start from the first part of a known solution.
    pub hints: HintSettings,
}

/// The `[rl.mask]` section.
#[derive(Clone, Copy, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct MaskSettings {
    /// The DPPO mask: leave out a token whose probability differs from the sampler's by more than
    /// this, in the direction of its advantage. A value of 1 masks no token.
    #[default = 0.15]
    pub token: f64,
    /// Sequence-level masking: leave out an episode whose probability is more than this many times
    /// the sampler's, for example 3. This costs an extra forward pass.
    pub sequence: Option<f64>,
}

/// The `[rl.entropy]` section.
#[derive(Clone, Copy, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct EntropySettings {
    /// The target entropy, in nats per token. There is no bonus unless `target` or `target_share`
    /// is set.
    pub target: Option<f64>,
    /// The target entropy, as a fraction of the mean entropy of the first five updates.
    pub target_share: Option<f64>,
    /// The step size of the entropy coefficient. The coefficient rises by this much after an update
    /// whose entropy is below the target, and falls by this much after any other update.
    #[default = 0.005]
    pub coef_delta: f64,
    /// The maximum entropy coefficient.
    #[default = 1.0]
    pub coef_max: f64,
}

/// The `[rl.shaping]` section.
#[derive(Clone, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ShapingSettings {
    /// A Python function that takes an episode and returns a number from 0 to 1, named as
    /// `file.py:name` or `module:name`.
    pub function: Option<String>,
    /// The reward for a function value of 1, as a fraction of the reward for one correct test
    /// output. It must be below 1, so that a wrong episode never outranks a correct one.
    #[default = 0.1]
    pub weight: f64,
}

/// The values of `rl.unfinished`, for an episode that ends without an answer. The exact-match
/// reward of such an episode is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Unfinished {
    /// Train on the episode as a failure, which is how an evaluation would score it.
    Fail,
    /// Leave the episode out of the loss and out of its group's mean reward (overlong filtering).
    Mask,
}

impl RlSettings {
    /// The number of steps and their learning rates.
    pub fn schedule(&self) -> Schedule {
        let Self { learning_rate, warmup, decay, steps, .. } = *self;
        Schedule { learning_rate, warmup, decay, steps }
    }
}

/// The `[iterate]` section.
#[derive(Clone, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct IterateSettings {
    /// The number of rounds. Each round is a separate run, stored in `round-1`, `round-2` and so on
    /// inside the run folder.
    #[default = 3]
    pub rounds: u64,
    /// The student of the first round: `sft`, `rl`, `best`, `base` or a folder.
    #[default = "sft"]
    pub start_from: String,
}

/// The `[eval]` section.
#[derive(Clone, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct EvalSettings {
    /// The evaluation tasks, with entries as in `distill.tasks`. Each entry also gets a score of
    /// its own.
    #[schemars(with = "Vec<serde_json::Value>")]
    #[default(vec!["arc-agi-2/evaluation".into()])]
    pub tasks: Vec<TaskSource>,
    /// The number of episodes that are played for each task.
    #[default = 2]
    pub samples: usize,
    /// The sampling temperature, which `solve` and `submit` use too. 0 means greedy decoding.
    #[default = 0.6]
    pub temperature: f64,
    /// Top-k sampling: keep only this many of the most likely tokens. 0 keeps all tokens.
    pub top_k: usize,
    /// Nucleus sampling, applied after `top_k`: keep the most likely tokens whose probabilities add
    /// up to this value.
    #[default = 1.0]
    pub top_p: f64,
    /// Min-p sampling, applied after `top_p`: keep the tokens whose probability is at least this
    /// fraction of the highest probability.
    pub min_p: f64,
    /// The sampler that generates the episodes of `eval`, `solve` and `submit`.
    pub sampler: SamplerChoice,
    /// Store the log-probabilities of the sampled tokens with each episode that is played.
    pub logprobs: bool,
    /// How the two attempts that the official ARC score allows are chosen from a task's episodes.
    pub attempts: Choice,
    /// Also score a rotated and recoloured copy of each puzzle.
    pub augment: bool,
    /// Limits on the number of tool calls. Each entry of `tasks` is scored once more for each
    /// limit, with that limit as `episode.max_calls`.
    pub call_caps: Vec<usize>,
    /// Also solve the puzzles with each of these strategies, using the settings in `[submit]`. Each
    /// strategy's score is reported against the tokens that it spends.
    pub strategies: Vec<Strategy>,
    /// The contamination check: what the training stages do with tasks that overlap `eval.tasks`.
    /// Only `allow` lets `eval` score an adapter on tasks that the adapter was trained on.
    #[default(Overlaps::Refuse)]
    pub overlaps: Overlaps,
}

impl EvalSettings {
    /// The top-k, top-p and min-p filters, in the form that the sampler takes.
    pub fn truncation(&self) -> Truncation {
        Truncation { top_k: self.top_k, top_p: self.top_p, min_p: self.min_p }
    }
}

/// The values of `eval.sampler`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum SamplerChoice {
    /// The built-in sampler, on the GPUs of `devices.eval`.
    #[default]
    Builtin,
    /// The inference servers of `[servers]`. The command itself then loads no weights.
    Servers,
}

/// The values of `eval.overlaps`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Overlaps {
    /// Refuse to start the stage.
    Refuse,
    /// Leave the overlapping tasks out of training.
    Exclude,
    /// Train on the overlapping tasks, with a warning.
    Allow,
}
