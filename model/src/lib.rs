//! The Qwen3 and Llama decoder on libtorch: LoRA, exact gradients a layer at a time, and a
//! batched sampler.
//!
//! It deals in token ids and log-probabilities, and knows nothing of chat, ARC or losses. One
//! thread owns a [`Decoder`]; other threads reach it through a [`Sampler`].
//!
//! Shapes in comments: `T` tokens, `K` keys, `H` query heads, `G` key/value heads, `D` head size.

mod adapter;
mod attention;
mod backprop;
mod block;
mod cache;
mod config;
mod decoder;
mod engine;
mod fold;
mod head;
mod linear;
mod memory;
mod merge;
mod nf4;
mod pack;
mod peft;
mod pointwise;
mod rope;
mod runtime;
mod sampler;
mod slices;
mod store;
mod weights;

pub use adapter::{Adapter, LoraSettings};
pub use backprop::{Backprop, Keep, Prefix};
pub use config::ModelConfig;
pub use decoder::Decoder;
pub use linear::Quantization;
pub use memory::{Footprint, Workload};
pub use pack::{Context, Row};
pub use peft::{ADAPTER_CONFIG, ADAPTER_WEIGHTS};
pub use rope::Yarn;
pub use runtime::{Precision, Runtime};
pub use sampler::{Completion, Request, Sampler, Sampling};
pub use weights::{TensorFiles, save_tensors};
