//! The Qwen3 and Llama decoder on libtorch: LoRA, exact gradients a layer at a time, and a
//! paged sampler.
//!
//! It deals in token ids and log-probabilities, and knows nothing of chat, ARC or losses. One
//! thread owns a [`Decoder`]; other threads reach it through a [`Sampler`].
//!
//! Shapes in comments: `T` tokens, `K` keys, `H` query heads, `G` key/value heads, `D` head size.

mod adapter;
mod backprop;
mod block;
mod compat;
mod config;
mod decoder;
mod flops;
mod head;
mod linear;
mod low_rank;
mod memory;
mod memory_plan;
mod merge;
mod pack;
mod peft;
mod planner;
mod rope;
mod runtime;
mod sampler;
mod tape;
mod tying;
mod weights;
mod yarn;

pub use adapter::{Adapter, LoraSettings};
pub use arc_kernels::PAGE_TOKENS;
pub use arc_ops::{OutOfMemory, catch_failure, cause_of_panic};
pub use backprop::{Backprop, Prefix};
pub use compat::*;
pub use config::{ModelConfig, Quantization};
pub use decoder::Decoder;
pub use flops::Flops;
pub use memory::{Footprint, PassMemory, Workload};
pub use memory_plan::{MemoryBudget, MemoryPlan, SavedTensors};
pub use pack::{Context, Row};
pub use peft::{ADAPTER_CONFIG, ADAPTER_WEIGHTS};
pub use runtime::{Capture, KernelChoice, Precision, Replay, Runtime};
pub use sampler::{
    Completion, Engine, EngineSettings, EngineStats, Request, Sampler, Sampling, Truncation,
};
pub use weights::{TensorFiles, save_tensors};
pub use yarn::Yarn;
