//! A causal language model with LoRA, its exact gradients and a sampler.
//!
//! One of two backends runs the model's layers: the native one (`native`), which is written on
//! libtorch, or Python's transformers (`transformers`). The output layer, the adapter's values and
//! the sampler's loop are shared by both.
//!
//! This crate deals in token ids and log-probabilities, and knows nothing of chat, ARC or losses.
//! One thread owns a [`Decoder`]; other threads reach the decoder through a [`Sampler`].
//!
//! Shapes in comments: `T` tokens, `N` positions that are scored or sampled from, `H` query heads,
//! `G` key/value heads, `D` head size.

mod adapter;
mod backbone;
mod backends;
mod backprop;
mod config;
mod config_json;
mod decoder;
mod flops;
mod head;
mod linear;
mod memory;
mod memory_plan;
mod merge;
mod native;
mod peft;
mod planner;
mod positions;
mod projections;
mod runtime;
mod sampler;
mod targets;
mod transformers;
mod tying;
mod weights;

pub use adapter::{Adapter, LoraSettings};
pub use arc_ops::kernels::PAGE_TOKENS;
pub use arc_ops::{OutOfMemory, catch_failure, cause_of_panic};
pub use backbone::{Context, Prefix, Row};
pub use backprop::{Backprop, EntropyUse};
pub use config::{ModelConfig, Quantization};
pub use decoder::Decoder;
pub use flops::Flops;
pub use memory::{Footprint, PREFILL_TOKENS, PassMemory, Workload};
pub use memory_plan::{MemoryBudget, MemoryPlan, SavedTensors};
pub use peft::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, partial_targets};
pub use positions::Yarn;
pub use runtime::{CacheDtype, Capture, KernelChoice, Precision, Replay, Runtime};
pub use sampler::{
    Completion, DryRun, Engine, EngineSettings, EngineStats, Request, Sampler, Sampling, StepWork,
    Truncation,
};
pub use transformers::loading::Loaded;
pub use transformers::python::{Answer, NewBackbone, PythonBackbone};
pub use weights::{TensorFiles, save_tensors};
