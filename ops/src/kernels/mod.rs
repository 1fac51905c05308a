//! Kernels for CPUs with AVX-512 and bf16 instructions, where libtorch's own are several times
//! slower than the hardware allows: attention, the sampler's products, and the passes between.
//! For CPUs with only AVX2, there are those of a sampler's step in fp32.
//!
//! Each has a twin made of libtorch's operators in `arc_ops`, which the tests hold it to.
//! This crate deals in slices, and knows nothing of tensors or models.

mod aligned;
#[cfg(target_arch = "x86_64")]
mod amx;
mod attention;
mod attention_gradient;
mod cpu;
mod fp32;
mod lanes;
mod matrix;
mod memory;
mod paged;
mod product;
mod rows;
mod threads;

pub use attention::{Heads, Queries};
pub use attention_gradient::{Attended, AttentionGradient};
pub use cpu::{Bf16, Kernels, WIDTH_STEP};
pub use fp32::Fp32Kernels;
pub use matrix::Matrix;
pub use memory::Memory;
pub use paged::{PAGE_TOKENS, PageTile, Pages};
