use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use arc_data::files::{write_file, write_private_file};
use arc_envs::games::GameSettings;
use arc_envs::puzzles::Harness;
use arc_envs::{EnvKind, EnvSettings};
use arc_masking::ChatFamily;
use arc_model::{KernelChoice, LoraSettings, Precision, Quantization, Yarn};
use arc_rollout::BuiltInTeacher;
use arc_rollout::servers::{
    BaseDifference, ServerApi, ServerSettings, TeacherApi, TeacherSettings,
};
use arc_sandbox::SandboxSettings;
use arc_trainer::{OptimizerSettings, TrainerSettings};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

use crate::data::DataSource;
use crate::source::ConfigSource;
use crate::stages::{DistillSettings, EvalSettings, IterateSettings, RlSettings, SftSettings};
use crate::submit::{Strategy, SubmitSettings};

/// A whole config. Each field is the section of its name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Where the run is stored, and its seed.
    pub run: RunSettings,
    /// The student.
    pub model: ModelSettings,
    /// The adapter.
    pub lora: LoraSection,
    /// What tasks are played in, and how they are rewarded.
    pub env: EnvSettings,
    /// Further environments as `[envs.NAME]`, with the keys of `[env]`. An entry of a list of tasks
    /// chooses one with `env = "NAME"`, and `puzzles` is always there.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub envs: BTreeMap<String, EnvSettings>,
    /// ARC-AGI-3, in `play` and in environments of the kind `games`.
    pub games: GameSettings,
    /// How a task is put to a model, in `distill`, `rl`, `eval` and `solve` alike.
    pub harness: Harness,

    /// The budget that `distill`, `rl` and `eval` share, in the student's tokens.
    pub episode: EpisodeSettings,
    /// What confines and limits a model's code.
    pub sandbox: SandboxSettings,
    /// Which of a node's visible GPUs do what. An empty list stands for the first GPU.
    pub devices: DeviceSettings,
    /// The built-in sampler of each rank.
    pub sampler: SamplerSettings,
    /// What samples for RL in place of the built-in sampler.
    pub servers: ServerSettings,
    /// Trades memory for speed, and changes no gradient.
    pub trainer: TrainerSettings,
    /// AdamW, in SFT and RL.
    pub optimizer: OptimizerSettings,
    /// Who plays in `distill`, and as the checkpoint `teacher`.
    pub teacher: TeacherSettings,
    /// A second model, which gives the answers that the budget has to demand in `distill` and
    /// `eval`. It has the keys of `[teacher]`.
    pub escalation: Option<TeacherSettings>,
    /// Proposes ideas for `puzzles synthesize`, which by default the teacher does. It has the keys
    /// of `[teacher]`.
    pub proposer: Option<TeacherSettings>,
    /// Collecting a teacher's traces.
    pub distill: DistillSettings,
    /// The cold start.
    pub sft: SftSettings,
    /// Reinforcement learning.
    pub rl: RlSettings,
    /// Expert iteration: rounds of `distill` with the student, and `sft` on what it solves.
    pub iterate: IterateSettings,
    /// Scoring checkpoints.
    pub eval: EvalSettings,
    /// Solving puzzles for a submission, and in `eval.strategies`. Episodes are sampled as `[eval]` says.
    pub submit: SubmitSettings,
    /// Where metrics go, beside `metrics.jsonl`.
    pub tracking: TrackingSettings,
    /// No section: the keys of `trainer` that the config's file leaves out.
    #[serde(skip)]
    pub left_to_plan: LeftToPlan,
    /// No section: where the config came from.
    #[serde(skip)]
    pub source: ConfigSource,
}

/// The keys that the memory plan decides. By default it decides none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LeftToPlan {
    /// `trainer.recompute`
    pub recompute: bool,
    /// `trainer.offload`
    pub offload: bool,
    /// `sampler.memory_gb`, on a GPU.
    pub cache: bool,
}

impl LeftToPlan {
    /// Those that a config file does not give.
    pub fn of_file(file: &toml::Table) -> Self {
        let lacks = |section, key| file.get(section).and_then(|keys| keys.get(key)).is_none();
        Self {
            recompute: lacks("trainer", "recompute"),
            offload: lacks("trainer", "offload"),
            cache: lacks("sampler", "memory_gb"),
        }
    }
}

impl Config {
    /// The file that gives this config.
    pub fn to_file(&self) -> Result<toml::Table> {
        let mut file = toml::Table::try_from(self).context("cannot write the config as TOML")?;
        let LeftToPlan { recompute, offload, cache } = self.left_to_plan;
        let keys = [
            ("trainer", "recompute", recompute),
            ("trainer", "offload", offload),
            ("sampler", "memory_gb", cache),
        ];
        for (section, key, _) in keys.into_iter().filter(|(.., is_left)| *is_left) {
            file[section].as_table_mut().and_then(|keys| keys.remove(key));
        }

        let has_rows =
            self.envs.values().chain([&self.env]).any(|env| env.kind != EnvKind::PUZZLES);
        // Rows have the `python` tool only if the file names it.
        if has_rows
            && !self.harness.names_python
            && let Some(harness) = file["harness"].as_table_mut()
        {
            harness.remove("python");
        }
        Ok(file)
    }

    /// Writes a file that holds some of the config. Where free-form fields may hold a key, only its
    /// owner can read it.
    pub fn write_privately(&self, path: &Path, text: &str) -> Result<()> {
        let teachers = || [&self.teacher].into_iter().chain(&self.escalation).chain(&self.proposer);
        let env_urls = self.envs.values().chain([&self.env]).flat_map(|env| &env.url);
        let mut urls =
            teachers().map(|teacher| &teacher.url).chain(&self.servers.urls).chain(env_urls);
        let may_hold_keys = teachers().any(|teacher| !teacher.extra.is_empty())
            || !self.servers.flags.is_empty()
            || !self.servers.command.is_empty()
            || urls.any(|url| url.contains(['@', '?']));
        if may_hold_keys { write_private_file(path, text) } else { write_file(path, text) }
    }

    /// Where `distill` writes.
    pub fn distill_out(&self) -> PathBuf {
        self.distill.out.clone().unwrap_or_else(|| self.run.dir.join("traces.jsonl"))
    }

    /// How many steps old RL's episodes may be, with whichever sampler it has.
    pub fn staleness(&self) -> u64 {
        match self.servers.api {
            ServerApi::None => self.sampler.staleness,
            _ => self.servers.staleness,
        }
    }

    /// The config of `submit`. Its one strategy is `submit.strategy`, and its base may be quantised to
    /// fit the machine.
    pub fn for_submit(mut self) -> Self {
        self.eval.strategies = vec![self.submit.strategy];
        self.servers.allow_different.push(BaseDifference::Quantization);
        self.model.allow_different.push(ModelDifference::Quantization);
        self
    }

    pub fn trains_at_test_time(&self) -> bool {
        self.eval.strategies.contains(&Strategy::Ttt)
    }

    /// The teacher's model, or `search`.
    pub fn teacher_name(&self) -> &str {
        if self.teacher.api == TeacherApi::Search {
            BuiltInTeacher::NAME
        } else {
            &self.teacher.model
        }
    }

    /// The `start_from` of `sft` or `rl`.
    pub fn start_of(&self, stage: &str) -> &str {
        if stage == "rl" { &self.rl.start_from } else { &self.sft.start_from }
    }

    /// What `sft` reads.
    pub fn sft_data(&self) -> Vec<DataSource> {
        if self.sft.data.is_empty() {
            vec![self.distill_out().into()]
        } else {
            self.sft.data.clone()
        }
    }
}

/// `[run]`
#[derive(Clone, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RunSettings {
    /// The run folder.
    #[default = "runs/default"]
    pub dir: PathBuf,
    /// Seeds the adapter, the order of the data, and sampling.
    pub seed: u64,
    /// How many of a stage's newest checkpoints are kept. RL also keeps its best one, and its last
    /// healthy one.
    #[default = 3]
    pub keep_checkpoints: usize,
    /// Also save a checkpoint at each multiple of this step, and never prune it.
    pub keep_every: Option<u64>,
    /// Go on where the filesystem has no locks. Nothing then keeps two commands from writing the
    /// same files.
    pub allow_unlocked: bool,
}

/// `[model]`
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ModelSettings {
    /// A hub id or a folder: a causal language model in safetensors. It is the one key that must
    /// be given.
    pub name: String,
    /// Its commit, branch or tag on the hub. By default the commit that the run began with, or `main`.
    pub revision: Option<String>,
    /// What runs its layers.
    pub backend: Backend,
    /// How conversations are written for it. By default that follows from its chat template.
    pub chat_format: Option<ChatFamily>,
    /// Whether the ranks of the transformers back end share its weights, through FSDP2. By default
    /// they do if training would not fit one device.
    pub shard: Option<bool>,
    /// The number type of the frozen weights.
    pub dtype: Precision,
    /// How the blocks' linear layers are held.
    pub quantization: Quantization,
    /// What computes the operations between products.
    pub kernels: KernelChoice,
    /// Stretches the model's positions. It is off unless `factor` is given.
    pub yarn: Option<Yarn>,
    /// The ways in which it may differ from the model that an adapter was trained on.
    pub allow_different: Vec<ModelDifference>,
}

/// `[lora]`
#[derive(Clone, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct LoraSection {
    /// The rank of each update.
    #[default(LoraSettings::default().rank)]
    pub rank: u32,
    /// Updates are scaled by `alpha / rank`.
    #[default(LoraSettings::default().alpha)]
    pub alpha: u32,
    /// The layers that are adapted, by the ends of their names, such as `q_proj`. `experts` stands
    /// for the experts of a mixture. By default every linear layer of the blocks except routers.
    pub targets: Vec<String>,
}

impl LoraSection {
    /// The size of a new adapter. Its targets are part of the model's config.
    pub fn size(&self) -> LoraSettings {
        LoraSettings { rank: self.rank, alpha: self.alpha }
    }

    pub fn set_size(&mut self, size: LoraSettings) {
        self.rank = size.rank;
        self.alpha = size.alpha;
    }
}

/// A way in which a model can differ from the one that an adapter was trained on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ModelDifference {
    /// It is another model of the same shape.
    Weights,
    /// `model.chat_format`.
    ChatFormat,
    /// `model.quantization`.
    Quantization,
    /// `model.yarn`.
    Yarn,
}

/// `model.backend`
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    /// The native one where it can, and else transformers.
    #[default]
    Auto,
    /// Our own decoder, for dense Qwen3, Qwen2 and Llama models. It is the quicker one.
    Native,
    /// Any causal language model of transformers, through peft.
    Transformers,
}

/// `[devices]`
#[derive(Clone, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DeviceSettings {
    /// The GPUs of `sft`, with a rank on each.
    pub sft: Vec<usize>,
    /// Those of `rl`.
    pub rl: Vec<usize>,
    /// Those of the servers that `rl` or `serve` starts.
    pub servers: Vec<usize>,
    /// Those of `eval`, `submit` and `play`. `solve` takes the first.
    pub eval: Vec<usize>,
    /// The ranks on a machine without a GPU, where the lists do not apply.
    #[default = 1]
    pub cpu_ranks: usize,
    /// The GiB that a rank plans to fill when it trains. By default 92% of what other programs have
    /// left of its GPU, or its share of half the machine's memory.
    pub memory_gb: Option<f64>,
    /// One device's peak, for the metric `mfu` and for `plan`'s hours. By default it is measured.
    pub peak_tflops: Option<f64>,
    /// A rank whose heartbeat stops for this long ends the job. Joining may take five times as long.
    #[default = 120.0]
    pub patience_seconds: f64,
}

impl DeviceSettings {
    /// Each list of GPUs, after its key.
    pub fn lists(&self) -> [(&'static str, &[usize]); 4] {
        [
            ("devices.sft", &self.sft),
            ("devices.rl", &self.rl),
            ("devices.servers", &self.servers),
            ("devices.eval", &self.eval),
        ]
    }
}

/// `[episode]`
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct EpisodeSettings {
    /// The whole episode. By default the model's positions, up to 32,768, or four times
    /// `context_tokens`.
    pub max_tokens: Option<usize>,
    /// The longest context. When it is full the model writes a summary, and goes on from that.
    pub context_tokens: Option<usize>,
    /// What is kept free for the answer or a summary. By default an eighth of a context.
    pub answer_tokens: Option<usize>,
    /// The tool calls after which the answer is asked for. By default there is no limit.
    pub max_calls: Option<usize>,
}

/// `[sampler]`
#[derive(Clone, Copy, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SamplerSettings {
    /// The most GiB for its KV cache, which must hold one whole episode. By default what a GPU has
    /// free, or 8 on a CPU, where up to half may go to a copy of the weights.
    #[default = 8.0]
    pub memory_gb: f64,
    /// The most episodes at once on a rank. If they outgrow the cache, the youngest wait.
    #[default = 64]
    pub max_episodes: usize,
    /// In RL, how many updates an episode may outlive. It waits during each, and goes on under the
    /// new adapter. 0 is strictly on-policy, and a step then waits for its slowest episode.
    pub staleness: u64,
    /// Make its batches, and so its rounding, independent of how long tools take. That is slower.
    pub deterministic: bool,
    /// The most tokens to draft from an episode's own context, and verify in one step. 0 turns
    /// that off. By default 8 on a CPU, and 0 on a GPU.
    pub draft_tokens: Option<usize>,
    /// Replay decoding steps as CUDA graphs. They need the Triton kernels.
    #[default = true]
    pub graphs: bool,
}

/// `[tracking]`
#[derive(Clone, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TrackingSettings {
    /// Write TensorBoard's event files into the run folder.
    #[default = true]
    pub tensorboard: bool,
    /// Also log to this Weights & Biases project. It needs the `wandb` package.
    pub wandb_project: Option<String>,
}
