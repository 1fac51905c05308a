//! The config sections that several commands share, such as `[run]`, `[model]` and `[devices]`.

use std::path::PathBuf;

use arc_masking::ChatFamily;
use arc_model::{CacheDtype, KernelChoice, LoraSettings, Precision, Quantization, Yarn};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

/// The `[run]` section.
#[derive(Clone, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RunSettings {
    /// The run folder, which receives the checkpoints, metrics and results.
    #[default = "runs/default"]
    pub dir: PathBuf,
    /// The random seed for the adapter's initialisation, the order of the data, and sampling.
    pub seed: u64,
    /// The number of recent checkpoints that each stage keeps. RL also keeps its best checkpoint
    /// and its last healthy one.
    #[default = 3]
    pub keep_checkpoints: usize,
    /// Also save a checkpoint at every step that is a multiple of this number. These checkpoints
    /// are never deleted.
    pub keep_every: Option<u64>,
    /// Allow a filesystem that has no file locks. Nothing then prevents two commands from writing
    /// the same files.
    pub allow_unlocked: bool,
}

/// The `[model]` section.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ModelSettings {
    /// The Hugging Face id or the local folder of a causal language model in safetensors format.
    /// This is the only required key.
    pub name: String,
    /// The model's commit, branch or tag on the hub. The default is the commit that the run began
    /// with, or `main` for a new run.
    pub revision: Option<String>,
    /// The implementation that runs the model's layers.
    pub backend: Backend,
    /// The chat format in which conversations are rendered. By default it is detected from the
    /// model's chat template.
    pub chat_format: Option<ChatFamily>,
    /// Shard the model's weights across the ranks with FSDP2. This needs the transformers back end.
    /// By default the weights are sharded if training would not fit on one device.
    pub shard: Option<bool>,
    /// The data type of the frozen base weights.
    pub dtype: Precision,
    /// The quantisation of the linear layers in the transformer blocks.
    pub quantization: Quantization,
    /// The kernels for the operations between the matrix multiplications.
    pub kernels: KernelChoice,
    /// YaRN RoPE scaling, which extends the model's context length. It is off unless `factor` is set.
    pub yarn: Option<Yarn>,
    /// The ways in which this model may differ from the model that an adapter was trained on. Any
    /// other difference is an error.
    pub allow_different: Vec<ModelDifference>,
}

/// The `[lora]` section.
#[derive(Clone, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct LoraSection {
    /// The LoRA rank, which peft calls `r`.
    #[default(LoraSettings::default().rank)]
    pub rank: u32,
    /// The LoRA alpha. The adapter's output is scaled by `alpha / rank`.
    #[default(LoraSettings::default().alpha)]
    pub alpha: u32,
    /// The target modules, given by the ends of their names, such as `q_proj`. `experts` selects
    /// the experts of a mixture-of-experts model. The default is every linear layer in the
    /// transformer blocks, except for routers.
    pub targets: Vec<String>,
}

impl LoraSection {
    /// The rank and alpha of a new adapter. The target modules are part of the model's config.
    pub fn size(&self) -> LoraSettings {
        LoraSettings { rank: self.rank, alpha: self.alpha }
    }

    pub fn set_size(&mut self, size: LoraSettings) {
        self.rank = size.rank;
        self.alpha = size.alpha;
    }
}

/// A way in which a model can differ from the model that an adapter was trained on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ModelDifference {
    /// The model has the same shape but other weights.
    Weights,
    /// `model.chat_format` differs.
    ChatFormat,
    /// `model.quantization` differs.
    Quantization,
    /// `model.yarn` differs.
    Yarn,
}

/// The values of `model.backend`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    /// The native back end if it supports the model, and otherwise transformers.
    #[default]
    Auto,
    /// The built-in decoder, for dense Qwen3, Qwen2 and Llama models. It is the faster back end.
    Native,
    /// transformers with peft, for any causal language model that transformers supports.
    Transformers,
}

/// The `[devices]` section.
#[derive(Clone, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DeviceSettings {
    /// The GPUs that `sft` trains on, with one rank (process) on each.
    pub sft: Vec<usize>,
    /// The GPUs that `rl` trains on, with one rank on each.
    pub rl: Vec<usize>,
    /// The GPUs of the inference servers that `rl` or `serve` starts.
    pub servers: Vec<usize>,
    /// The GPUs of `eval`, `submit` and `play`. `solve` uses the first of them.
    pub eval: Vec<usize>,
    /// The number of ranks on a machine without a GPU, where the lists of GPUs do not apply.
    #[default = 1]
    pub cpu_ranks: usize,
    /// The memory that each rank plans to use for training, in GiB. On a GPU the default is 92% of
    /// the memory that other programs have left free. On a CPU the ranks share half of the
    /// machine's memory by default.
    pub memory_gb: Option<f64>,
    /// The peak TFLOPS of one device, used for the metric `mfu` and for the time estimates of
    /// `plan`. By default it is measured.
    pub peak_tflops: Option<f64>,
    /// The heartbeat timeout: the job ends if a rank is silent for this long. At the start, a rank
    /// may take five times as long to join.
    #[default = 120.0]
    pub patience_seconds: f64,
}

impl DeviceSettings {
    /// The config key and the value of each list of GPUs.
    pub fn lists(&self) -> [(&'static str, &[usize]); 4] {
        [
            ("devices.sft", &self.sft),
            ("devices.rl", &self.rl),
            ("devices.servers", &self.servers),
            ("devices.eval", &self.eval),
        ]
    }
}

/// The `[episode]` section.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct EpisodeSettings {
    /// The maximum length of a whole episode. The default is the model's context length, up to
    /// 32,768. If `context_tokens` is set, the default is four times that value.
    pub max_tokens: Option<usize>,
    /// The maximum length of one context. When the context is full, the model writes a summary and
    /// continues from that summary in a new context.
    pub context_tokens: Option<usize>,
    /// The tokens that are reserved for the final answer or a summary. The default is an eighth of
    /// a context.
    pub answer_tokens: Option<usize>,
    /// The number of tool calls after which the model is asked for its answer. By default there is
    /// no limit.
    pub max_calls: Option<usize>,
}

/// The `[sampler]` section.
#[derive(Clone, Copy, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SamplerSettings {
    /// The maximum size of the KV cache in GiB. The cache must hold at least one whole episode. On
    /// a GPU the default is the free memory. On a CPU the default is 8, of which up to half may go
    /// to a copy of the weights.
    #[default = 8.0]
    pub memory_gb: f64,
    /// The data type of the KV cache, in the built-in sampler and in the servers that a command
    /// starts. FP8 is less exact, and on a CPU it is slower.
    pub cache_dtype: CacheDtype,
    /// The maximum number of concurrent episodes on a rank. Fewer are admitted if they would
    /// outgrow the KV cache.
    #[default = 64]
    pub max_episodes: usize,
    /// Partial rollouts in RL: the number of updates that one episode may span. The episode pauses
    /// during each update, and continues with the new adapter. 0 is strictly on-policy, so each
    /// step waits for its slowest episode.
    pub staleness: u64,
    /// Make the sampler's batches, and therefore its rounding, independent of how long tool calls
    /// take. Sampling is then slower, and the staleness is 0.
    pub deterministic: bool,
    /// Speculative decoding: the maximum number of tokens that are drafted from an episode's own
    /// context and verified in one step. 0 turns drafting off. The default is 8 on a CPU and 0 on
    /// a GPU.
    pub draft_tokens: Option<usize>,
    /// Replay decoding steps as CUDA graphs. This needs the Triton kernels.
    #[default = true]
    pub graphs: bool,
}

/// The `[tracking]` section.
#[derive(Clone, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TrackingSettings {
    /// Write TensorBoard event files into the run folder.
    #[default = true]
    pub tensorboard: bool,
    /// Also log to this Weights & Biases project. This needs the `wandb` package.
    pub wandb_project: Option<String>,
}
