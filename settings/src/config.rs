//! [`Config`], the struct that holds every section of a config, and how it is written back to a file.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use arc_data::files::{write_file, write_private_file};
use arc_envs::games::GameSettings;
use arc_envs::puzzles::Harness;
use arc_envs::{EnvKind, EnvSettings};
use arc_rollout::BuiltInTeacher;
use arc_rollout::servers::{
    BaseDifference, ServerApi, ServerSettings, TeacherApi, TeacherSettings,
};
use arc_sandbox::SandboxSettings;
use arc_trainer::{OptimizerSettings, TrainerSettings};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::data::DataSource;
use crate::sections::{
    DeviceSettings, EpisodeSettings, LoraSection, ModelDifference, ModelSettings, RunSettings,
    SamplerSettings, TrackingSettings,
};
use crate::source::ConfigSource;
use crate::stages::{DistillSettings, EvalSettings, IterateSettings, RlSettings, SftSettings};
use crate::submit::{Strategy, SubmitSettings};

/// The keys of `[devices]` that list GPUs for training.
const TRAINING_LISTS: [&str; 3] = ["sft", "rl", "servers"];

/// A whole config. Each field is the TOML section of the same name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The run's output folder, its random seed, and the checkpoints that it keeps.
    pub run: RunSettings,
    /// The base model to train, also called the student.
    pub model: ModelSettings,
    /// The LoRA adapter, which holds all the trained weights.
    pub lora: LoraSection,
    /// The environment in which tasks are played, and its rewards.
    pub env: EnvSettings,
    /// Additional environments, each written as `[envs.NAME]` with the keys of `[env]`. An entry in
    /// a list of tasks selects its environment with `env = "NAME"`. The name `puzzles` is always
    /// defined.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub envs: BTreeMap<String, EnvSettings>,
    /// Settings for ARC-AGI-3 games, used by `play` and by environments of the kind `games`.
    pub games: GameSettings,
    /// How a task is presented to a model: the prompt, the tools and the form of the answer.
    /// `distill`, `rl`, `eval` and `solve` all use the same harness.
    pub harness: Harness,
    /// The limits on an episode (one rollout) in `distill`, `rl` and `eval`. Lengths are counted in
    /// the student's tokens.
    pub episode: EpisodeSettings,
    /// The isolation and the resource limits for code that a model writes.
    pub sandbox: SandboxSettings,
    /// Assigns a node's visible GPUs to the commands. If none of `sft`, `rl` and `servers` is set,
    /// each command uses all the GPUs. Otherwise a list that is left out or empty means the first GPU.
    pub devices: DeviceSettings,
    /// The built-in sampler, which generates rollouts on each rank.
    pub sampler: SamplerSettings,
    /// Inference servers that generate RL's rollouts in place of the built-in sampler.
    pub servers: ServerSettings,
    /// Trade-offs between memory and speed in training. None of them changes the gradient.
    pub trainer: TrainerSettings,
    /// The AdamW optimiser, used by both SFT and RL.
    pub optimizer: OptimizerSettings,
    /// The teacher, which plays the episodes of `distill`. Other commands can use it under the
    /// checkpoint name `teacher`.
    pub teacher: TeacherSettings,
    /// A second model for `distill` and `eval`. When an episode's budget runs out and an answer is
    /// demanded, this model gives the answer. The section has the keys of `[teacher]`.
    pub escalation: Option<TeacherSettings>,
    /// The model that proposes ideas for `puzzles synthesize`. By default the teacher proposes them.
    /// The section has the keys of `[teacher]`.
    pub proposer: Option<TeacherSettings>,
    /// Distillation: collecting the teacher's successful episodes as traces for SFT.
    pub distill: DistillSettings,
    /// Supervised fine-tuning (SFT) on traces, which is the cold start before RL.
    pub sft: SftSettings,
    /// Reinforcement learning (RL) with multi-turn GRPO or one of its variants.
    pub rl: RlSettings,
    /// Expert iteration (rejection sampling). Each round runs `distill` with the student as the
    /// teacher, and then `sft` on the episodes that solved their task.
    pub iterate: IterateSettings,
    /// The evaluation of checkpoints.
    pub eval: EvalSettings,
    /// How `submit` and `eval.strategies` solve puzzles. The sampling parameters come from `[eval]`.
    pub submit: SubmitSettings,
    /// The experiment trackers that receive the metrics, in addition to `metrics.jsonl`.
    pub tracking: TrackingSettings,
    /// Not a section: the settings of memory and GPUs that the config file leaves out.
    #[serde(skip)]
    pub left_to_plan: LeftToPlan,
    /// Not a section: the file and the overrides that this config was read from.
    #[serde(skip)]
    pub source: ConfigSource,
    /// Not a section: whether `model` stands for the local teacher, and not for the run's student.
    #[serde(skip)]
    pub model_is_teacher: bool,
}

/// The keys whose values the plan chooses, because the user has not set them. The default
/// leaves no key to the plan.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LeftToPlan {
    /// The plan chooses `trainer.recompute`.
    pub recompute: bool,
    /// The plan chooses `trainer.offload`.
    pub offload: bool,
    /// On a GPU, the plan chooses `sampler.memory_gb`, the size of the KV cache.
    pub cache: bool,
    /// The plan chooses `devices.sft`, `devices.rl` and `devices.servers`.
    pub training_gpus: bool,
    /// The plan chooses `devices.eval`.
    pub eval_gpus: bool,
}

impl LeftToPlan {
    /// Leaves to the plan each of the keys that `file` does not set.
    pub fn of_file(file: &toml::Table) -> Self {
        let lacks =
            |section: &str, key: &str| file.get(section).and_then(|keys| keys.get(key)).is_none();
        let training_gpus = TRAINING_LISTS.iter().all(|key| lacks("devices", key));
        Self {
            training_gpus,
            eval_gpus: training_gpus && lacks("devices", "eval"),
            recompute: lacks("trainer", "recompute"),
            offload: lacks("trainer", "offload"),
            cache: lacks("sampler", "memory_gb"),
        }
    }
}

impl Config {
    /// A TOML file that loads as this config. Keys whose absence has a meaning are left out.
    pub fn to_file(&self) -> Result<toml::Table> {
        let mut file = toml::Table::try_from(self).context("cannot write the config as TOML")?;
        let mut remove = |section: &str, key: &str| {
            if let Some(keys) = file[section].as_table_mut() {
                keys.remove(key);
            }
        };

        if self.left_to_plan.recompute {
            remove("trainer", "recompute");
        }
        if self.left_to_plan.offload {
            remove("trainer", "offload");
        }
        if self.left_to_plan.cache {
            remove("sampler", "memory_gb");
        }

        for (key, gpus) in self.devices.lists() {
            let is_left_to_plan = if key == "devices.eval" {
                self.left_to_plan.eval_gpus
            } else {
                self.left_to_plan.training_gpus
            };
            if is_left_to_plan && gpus.is_empty() {
                remove("devices", key.trim_start_matches("devices."));
            }
        }

        // Dataset rows get the `python` tool only if the file sets `harness.python`, so writing the
        // default value would turn the tool on.
        let has_rows = self.env_sections().any(|env| env.kind != EnvKind::PUZZLES);
        if has_rows && !self.harness.names_python {
            remove("harness", "python");
        }
        Ok(file)
    }

    /// Writes `text`, which holds part of this config, to `path`. If the config may contain an API
    /// key, only the file's owner can read the file.
    pub fn write_privately(&self, path: &Path, text: &str) -> Result<()> {
        if self.may_hold_secrets() {
            write_private_file(path, text)
        } else {
            write_file(path, text)
        }
    }

    /// Whether a free-form field is set, or a URL has a user name or a query.
    fn may_hold_secrets(&self) -> bool {
        let teacher_urls = self.teachers().map(|(_, teacher)| &teacher.url);
        let env_urls = self.env_sections().flat_map(|env| &env.url);
        let mut urls =
            teacher_urls.chain(&self.servers.urls).chain(env_urls).chain(&self.rl.distill.url);

        self.teachers().any(|(_, teacher)| !teacher.extra.is_empty())
            || !self.servers.flags.is_empty()
            || !self.servers.command.is_empty()
            || urls.any(|url| url.contains(['@', '?']))
    }

    /// Each `[envs.NAME]`, and `[env]`.
    fn env_sections(&self) -> impl Iterator<Item = &EnvSettings> {
        self.envs.values().chain([&self.env])
    }

    /// The name and settings of `[teacher]`, and of `[escalation]` and `[proposer]` if they are set.
    pub(crate) fn teachers(&self) -> impl Iterator<Item = (&'static str, &TeacherSettings)> {
        let escalation = self.escalation.iter().map(|settings| ("escalation", settings));
        let proposer = self.proposer.iter().map(|settings| ("proposer", settings));
        [("teacher", &self.teacher)].into_iter().chain(escalation).chain(proposer)
    }

    /// The file to which `distill` writes its traces.
    pub fn distill_out(&self) -> PathBuf {
        self.distill.out.clone().unwrap_or_else(|| self.run.dir.join("traces.jsonl"))
    }

    /// The most steps by which RL's episodes may lag behind the trained policy, whether they come
    /// from the built-in sampler or from servers.
    pub fn staleness(&self) -> u64 {
        match self.servers.api {
            ServerApi::None if self.sampler.deterministic => 0,
            ServerApi::None => self.sampler.staleness,
            _ => self.servers.staleness,
        }
    }

    /// Adjusts the config for `submit`. Its only strategy is `submit.strategy`, and its base model
    /// may be quantised to fit the machine.
    pub fn for_submit(mut self) -> Self {
        self.eval.strategies = vec![self.submit.strategy];
        self.servers.allow_different.push(BaseDifference::Quantization);
        self.model.allow_different.push(ModelDifference::Quantization);
        self
    }

    pub fn trains_at_test_time(&self) -> bool {
        self.eval.strategies.contains(&Strategy::Ttt)
    }

    /// The name of the teacher's model, or `search` for the built-in teacher.
    pub fn teacher_name(&self) -> &str {
        if self.teacher.api == TeacherApi::Search {
            BuiltInTeacher::NAME
        } else {
            &self.teacher.model
        }
    }

    /// The `start_from` key of the stage `sft` or `rl`.
    pub fn start_of(&self, stage: &str) -> &str {
        if stage == "rl" { &self.rl.start_from } else { &self.sft.start_from }
    }

    /// The datasets that `sft` reads: `sft.data`, or by default the traces of `distill`.
    pub fn sft_data(&self) -> Vec<DataSource> {
        if self.sft.data.is_empty() {
            vec![self.distill_out().into()]
        } else {
            self.sft.data.clone()
        }
    }
}
