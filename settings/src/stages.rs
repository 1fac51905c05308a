use std::collections::BTreeMap;
use std::path::PathBuf;

use arc_model::Truncation;
use arc_rewards::{Choice, Scaling};
use arc_trainer::{Clipping, Decay, Loss, Schedule};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

use crate::data::DataSource;
use crate::submit::Strategy;
use arc_envs::TaskSource;

/// `[distill]`
#[derive(Clone, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DistillSettings {
    /// What the teacher plays. An entry is a name, a path, `{ source, label, ids, env }`, or
    /// `{ generate = { families, grades, count, max_side, seed } }`.
    #[schemars(with = "Vec<serde_json::Value>")]
    #[default(vec!["arc-agi-2/training".into()])]
    pub tasks: Vec<TaskSource>,
    /// The file of traces. By default `traces.jsonl` in the run folder.
    pub out: Option<PathBuf>,
    /// The most attempts at a task.
    #[default = 1]
    pub attempts: u64,
    /// A task is done once it has so many traces.
    #[default = 1]
    pub traces_per_task: usize,
    /// An episode that solves its task with a lower reward is no trace, such as a slow win of a game.
    pub min_reward: Option<f64>,
}

/// `[sft]`
#[derive(Clone, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SftSettings {
    /// Files or folders of traces, in any known format, or `{ source, weight }`. By default `distill.out`.
    #[schemars(with = "Vec<serde_json::Value>")]
    pub data: Vec<DataSource>,
    /// The adapter to continue: `base` for a new one, or a checkpoint of another run.
    #[default = "base"]
    pub start_from: String,
    /// Passes over the data.
    #[default = 2.0]
    pub epochs: f64,
    /// Optimiser steps. If given, `epochs` is ignored.
    pub steps: Option<u64>,
    /// Samples in a step.
    #[default = 16]
    pub batch_size: usize,
    /// The peak learning rate.
    #[default = 1e-4]
    pub learning_rate: f64,
    /// The share of the steps over which it rises.
    #[default = 0.05]
    pub warmup: f64,
    /// How it falls afterwards.
    #[default(Decay::Cosine)]
    pub decay: Decay,
    /// Steps between checkpoints.
    #[default = 100]
    pub checkpoint_every: u64,
    /// The share of the tasks whose traces are held out. Their loss is logged at each checkpoint.
    pub validation: f64,
    /// The longest trace. By default `episode.max_tokens`.
    pub max_tokens: Option<usize>,
    /// What becomes of a longer one.
    pub too_long: TooLong,
    /// Drop traces that repeat an earlier one.
    pub dedupe: bool,
    /// Also train on traces whose recorded `reward` is 0 or less, and on episodes of ours that were
    /// not wholly right.
    pub keep_failed: bool,
    /// The most traces of one task.
    pub max_per_task: Option<usize>,
    /// Stop at a broken record, where the default reports it and goes on.
    pub strict: bool,
    /// The field of a record that holds the messages, if it is not found by itself.
    pub messages_field: Option<String>,
    /// New names for the traces' tools, as in `{ run_code = "python" }`.
    pub rename_tools: BTreeMap<String, String>,
    /// A record with an unknown field such as `loss_mask_v2` is left out, unless that is named here.
    pub harmless_fields: Vec<String>,
    /// For records in a format of your own: `file.py:name` or `module:name`. It takes a record, and
    /// returns its chat messages, or a record with `messages` and `tools`, or `None` to leave it out.
    pub convert: Option<String>,
}

/// What becomes of a trace that is longer than the limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum TooLong {
    /// It is dropped. A student that sees only beginnings never learns to answer.
    #[default]
    Drop,
    /// It is cut after the last whole assistant turn that fits.
    Cut,
}

impl SftSettings {
    /// The steps over an epoch of so many samples, and their learning rates.
    pub fn schedule(&self, samples: usize) -> Schedule {
        let Self { learning_rate, warmup, decay, .. } = *self;
        let per_epoch = samples.div_ceil(self.batch_size) as f64;
        let steps = self.steps.unwrap_or((self.epochs * per_epoch).ceil() as u64);
        Schedule { learning_rate, warmup, decay, steps }
    }
}

/// `[rl]`
#[derive(Clone, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RlSettings {
    /// What is played, with entries as in `distill.tasks`. If any has a `weight`, groups are drawn
    /// from the entries in those proportions, and else from all tasks alike.
    #[schemars(with = "Vec<serde_json::Value>")]
    #[default(vec!["arc-agi-2/training".into()])]
    pub tasks: Vec<TaskSource>,
    /// The adapter to continue: `sft`, `base` for a new one, or a folder.
    #[default = "sft"]
    pub start_from: String,
    /// Rounds of sampling and training.
    #[default = 500]
    pub steps: u64,
    /// Episodes of one task, whose rewards are compared.
    #[default = 8]
    pub group_size: usize,
    /// Groups with unequal rewards that a step aims for.
    #[default = 8]
    pub groups: usize,
    /// Groups with equal rewards are replaced, by up to so many times `groups` others in a step.
    #[default = 3]
    pub refills: usize,
    /// Optimiser updates that a step's groups are divided among.
    #[default = 1]
    pub updates: usize,
    /// What advantages are divided by.
    pub scaling: Scaling,
    /// The peak learning rate.
    #[default = 1e-5]
    pub learning_rate: f64,
    /// The share of the steps over which it rises. AdamW's first updates are its largest.
    #[default = 0.02]
    pub warmup: f64,
    /// How it falls afterwards.
    #[default(Decay::None)]
    pub decay: Decay,
    /// Steps between checkpoints.
    #[default = 10]
    pub checkpoint_every: u64,
    /// How advantages become a loss.
    pub loss: Loss,
    /// The bounds of the loss's ratio.
    pub clip: Clipping,
    /// What is left out of the loss for being too far from the sampler's policy.
    pub mask: MaskSettings,
    /// An entropy bonus that acts only while the entropy is below a target.
    pub entropy: EntropySettings,
    /// The weight of a KL term that holds the policy near the adapter that it started from.
    pub kl: f64,
    /// What becomes of an episode that runs out of tokens or calls.
    #[default(Unfinished::Fail)]
    pub unfinished: Unfinished,
    /// Draw more often the tasks whose groups have been mixed.
    #[default = true]
    pub prefer_mixed: bool,
    /// Give each group a copy of its task that is turned, recoloured and reordered at random.
    pub augment: bool,
    /// The share of the tasks that are held out, of `distill` and `sft` too. They are played at each
    /// checkpoint, and decide which is `best`.
    pub validation: f64,
    /// Episodes of each held-out task.
    #[default = 2]
    pub validation_samples: usize,
    /// Stop after so many steps in a row with nothing to reinforce, or with a collapsed reward.
    #[default = 3]
    pub patience: u64,
    /// How often a run that collapses goes back to its best checkpoint and halves its learning
    /// rate, before it stops.
    pub rollbacks: usize,
    /// Stop if the sampler's and the trainer's log-probabilities differ by more, on average.
    #[default = 0.3]
    pub max_sampler_gap: f64,
    /// A control: deal each group's rewards to its episodes at random. What still improves is
    /// not learnt from the reward.
    pub shuffle_rewards: bool,
    /// A small reward of your own that never outranks the exact match. `env.rewards` has no such cap.
    pub shaping: ShapingSettings,
}

/// `[rl.mask]`
#[derive(Clone, Copy, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct MaskSettings {
    /// DPPO: a token whose probability has moved further than this from the sampler's, in the
    /// direction of its advantage. 1 masks none.
    #[default = 0.15]
    pub token: f64,
    /// An episode whose probability is more than this many times the sampler's, such as 3. It costs
    /// a forward pass.
    pub sequence: Option<f64>,
}

/// `[rl.entropy]`
#[derive(Clone, Copy, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct EntropySettings {
    /// The floor, in nats a token. Without it or `target_share`, there is no bonus.
    pub target: Option<f64>,
    /// The floor, as a share of the mean entropy of the first five updates.
    pub target_share: Option<f64>,
    /// What the bonus's coefficient gains after an update below the floor, and loses after any other.
    #[default = 0.005]
    pub coef_delta: f64,
    /// The most that the coefficient can be.
    #[default = 1.0]
    pub coef_max: f64,
}

/// `[rl.shaping]`
#[derive(Clone, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ShapingSettings {
    /// `file.py:name` or `module:name`. It takes an episode, and returns a number from 0 to 1.
    pub function: Option<String>,
    /// What 1 is worth, as a share of one right test output. It is below 1, so a wrong episode
    /// never outranks a right one.
    #[default = 0.1]
    pub weight: f64,
}

/// What RL does with an episode that ends without an answer. A puzzle's exact match is then 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Unfinished {
    /// It is trained as the failure that it would be in an evaluation.
    Fail,
    /// It is left out of the loss and of its group's mean.
    Mask,
}

impl RlSettings {
    /// The learning rate of each step.
    pub fn schedule(&self) -> Schedule {
        let Self { learning_rate, warmup, decay, steps, .. } = *self;
        Schedule { learning_rate, warmup, decay, steps }
    }
}

/// `[iterate]`
#[derive(Clone, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct IterateSettings {
    /// Each is a run of its own, in `round-1` and so on within the run folder.
    #[default = 3]
    pub rounds: u64,
    /// The first round's student: `sft`, `rl`, `best`, `base` or a folder.
    #[default = "sft"]
    pub start_from: String,
}

/// `[eval]`
#[derive(Clone, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct EvalSettings {
    /// What is scored, with entries as in `distill.tasks`. Each also gets a score of its own.
    #[schemars(with = "Vec<serde_json::Value>")]
    #[default(vec!["arc-agi-2/evaluation".into()])]
    pub tasks: Vec<TaskSource>,
    /// Episodes of each task.
    #[default = 2]
    pub samples: usize,
    /// The sampling temperature, of `solve` and `submit` too. 0 takes the likeliest token.
    #[default = 0.6]
    pub temperature: f64,
    /// Draw only among the likeliest so many tokens. 0 keeps all.
    pub top_k: usize,
    /// Of those, keep the likeliest that have this much probability together.
    #[default = 1.0]
    pub top_p: f64,
    /// Of those, keep the ones with at least this share of the likeliest one's probability.
    pub min_p: f64,
    /// What samples for `eval`, `solve` and `submit`.
    pub sampler: SamplerChoice,
    /// Store the sampled tokens' log-probabilities with each episode that is played.
    pub logprobs: bool,
    /// How the two attempts of the official score are taken from a task's episodes.
    pub attempts: Choice,
    /// Also score a turned and recoloured copy of each task.
    pub augment: bool,
    /// Also score each entry with each of these as `episode.max_calls`.
    pub call_caps: Vec<usize>,
    /// Also solve the puzzles with each of these, as `[submit]` says, and report its score against
    /// the tokens that it spends.
    pub strategies: Vec<Strategy>,
    /// What the training stages do with tasks that overlap these. Only `allow` lets `eval` score an
    /// adapter on tasks that it was trained on.
    #[default(Overlaps::Refuse)]
    pub overlaps: Overlaps,
}

impl EvalSettings {
    pub fn truncation(&self) -> Truncation {
        let mut truncation = Truncation::default();
        (truncation.top_k, truncation.top_p, truncation.min_p) =
            (self.top_k, self.top_p, self.min_p);
        truncation
    }
}

/// What samples the student's turns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum SamplerChoice {
    /// The built-in sampler, on `devices.eval`.
    #[default]
    Builtin,
    /// Those of `[servers]`. The command then loads no weights.
    Servers,
}

/// What becomes of training tasks that overlap the evaluation tasks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Overlaps {
    /// The stage does not start.
    Refuse,
    /// They are left out of training.
    Exclude,
    /// They are trained on, with a warning.
    Allow,
}
