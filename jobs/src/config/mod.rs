//! One TOML file describes a whole run. Relative paths start at the working directory.

mod data;
mod stages;
mod tasks;
mod validate;

use std::path::PathBuf;

use arc_model::{LoraSettings, Precision, Quantization, Yarn};
use arc_rollout::Harness;
use arc_sandbox::SandboxSettings;
use arc_servers::{ServerSettings, TeacherSettings};
use arc_trainer::{OptimizerSettings, TrainerSettings};
use serde::{Deserialize, Serialize};

pub use self::data::DataSource;
pub use self::stages::{
    DistillSettings, EvalSettings, Overlaps, RlSettings, SftSettings, Unfinished,
};
pub use self::tasks::TaskSource;

/// A whole config. Each field is the section of its name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[allow(missing_docs)]
pub struct Config {
    pub run: RunSettings,
    pub model: ModelSettings,
    pub lora: LoraSettings,
    pub harness: Harness,
    pub episode: EpisodeSettings,
    pub sandbox: SandboxSettings,
    pub devices: DeviceSettings,
    pub sampler: SamplerSettings,
    pub servers: ServerSettings,
    pub trainer: TrainerSettings,
    pub optimizer: OptimizerSettings,
    pub teacher: TeacherSettings,
    /// Gives the answers that the budget has to demand, in `distill` and `eval`.
    pub escalation: Option<TeacherSettings>,
    /// Proposes ideas for `puzzles synthesize`. By default the teacher does.
    pub proposer: Option<TeacherSettings>,
    pub distill: DistillSettings,
    pub sft: SftSettings,
    pub rl: RlSettings,
    pub eval: EvalSettings,
}

impl Config {
    /// Where `distill` writes.
    pub fn distill_out(&self) -> PathBuf {
        self.distill.out.clone().unwrap_or_else(|| self.run.dir.join("traces.jsonl"))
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
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RunSettings {
    /// The run folder.
    pub dir: PathBuf,
    /// Seeds the adapter, the order of the data, and sampling.
    pub seed: u64,
    /// How many of a stage's newest checkpoints are kept.
    pub keep_checkpoints: usize,
}

impl Default for RunSettings {
    fn default() -> Self {
        Self { dir: "runs/default".into(), seed: 0, keep_checkpoints: 3 }
    }
}

/// `[model]`
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ModelSettings {
    /// A hub id or a folder. The one key that must be given.
    pub name: String,
    /// The number type of the frozen weights.
    pub dtype: Precision,
    /// `nf4` holds the blocks' linear layers in 4 bits.
    pub quantization: Quantization,
    /// Stretches the model's positions.
    pub yarn: Option<Yarn>,
}

/// `[devices]`: which of a node's visible GPUs do what. An empty list stands for the first GPU.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DeviceSettings {
    /// The ranks of `sft`.
    pub sft: Vec<usize>,
    /// The ranks of `rl`.
    pub rl: Vec<usize>,
    /// The servers that `rl` or `serve` starts.
    pub servers: Vec<usize>,
    /// The ranks of `eval`.
    pub eval: Vec<usize>,
    /// The ranks on a machine without a GPU, where the lists do not apply.
    pub cpu_ranks: usize,
}

impl Default for DeviceSettings {
    fn default() -> Self {
        let [sft, rl, servers, eval] = Default::default();
        Self { sft, rl, servers, eval, cpu_ranks: 1 }
    }
}

/// `[episode]`: the budget that `distill`, `rl` and `eval` share, in the student's tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct EpisodeSettings {
    /// The whole episode. By default the model's positions, up to 32,768.
    pub max_tokens: Option<usize>,
    /// What is kept free for the answer. By default an eighth of `max_tokens`.
    pub answer_tokens: Option<usize>,
    /// The tool calls after which the answer is asked for. By default there is no limit.
    pub max_calls: Option<usize>,
}

/// `[sampler]`: the built-in sampler of each rank.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SamplerSettings {
    /// The size of its cache in GiB. Each episode takes room for `episode.max_tokens`.
    pub memory_gb: f64,
    /// The most episodes, however many would fit.
    pub max_episodes: usize,
    /// Make its batches, and so its rounding, independent of how long tools take. That is slower.
    pub deterministic: bool,
}

impl Default for SamplerSettings {
    fn default() -> Self {
        Self { memory_gb: 8.0, max_episodes: 64, deterministic: false }
    }
}
