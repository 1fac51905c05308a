//! The operations that a decoder is made of, each with a hand-written gradient, behind one trait:
//! [`Ops`]. This crate knows nothing of layers or adapters.
//!
//! [`Plain`] implements the trait with libtorch's own operators, and runs everywhere. [`Cpu`] and
//! [`Triton`] implement it with fused kernels. The [`Plain`] version of a fused operation is called
//! its *plain twin*. At start-up, [`verified`] compares each fused operation with its twin on the
//! real device, and falls back to the twin if the two differ.
//!
//! Shapes in comments: `T` tokens, `K` keys, `H` query heads, `G` key/value heads, `D` head size.
//! In grouped-query attention, a *group* is one key/value head with the `H / G` query heads that
//! share it.

mod angles;
mod attention;
mod cpu;
mod failure;
mod fallback;
mod fp8;
pub mod kernels;
mod kv_cache;
mod libtorch;
pub mod mailbox;
mod nf4;
mod offload;
mod ops;
mod plain;
mod speed;
mod trials;
mod triton;
mod upload;
mod verify;

pub use angles::Angles;
pub use attention::{Attention, AttentionBackend, KeysValues, Sequences};
pub use cpu::Cpu;
pub use failure::{OutOfMemory, catch_failure, cause_of_panic};
pub use fp8::Fp8;
pub use kv_cache::{CacheShape, KvCache, MOST_REPLAYED_TOKENS, Span, fp8_head_bytes};
pub use libtorch::add_scaled;
pub use nf4::Nf4;
pub use offload::{HostTensor, Offloader};
pub use ops::{
    AdamWStep, Logprobs, LoraMatrices, MOST_DECODING_ROWS, Norm, Ops, PackedMatrix, Softmax,
    WithLora,
};
pub use plain::Plain;
pub use speed::{measure_bandwidth, measure_flops};
pub use trials::Shapes;
pub use triton::Triton;
pub use upload::{PINNED_PIECE_BYTES, upload, upload_with};
pub use verify::{agrees, failure_of, fastest_attention, verified};
