//! Hand-written CPU kernels, for cases in which libtorch is several times slower than the hardware
//! allows. They work on slices, and know nothing of tensors or models.
//!
//! - [`Kernels`] needs AVX-512 with bf16 instructions. It has attention, the sampler's matrix
//!   products, and the element-wise passes between the products.
//! - [`Fp32Kernels`] needs only AVX2. It has the products and the attention of a sampler's step.
//!
//! Each kernel has a twin made of libtorch's operators in [`crate::Plain`], and the tests compare
//! the two.
//!
//! Shapes in comments: `T` tokens, `K` keys, `H` query heads, `G` key/value heads, `D` head size.

mod aligned;
#[cfg(target_arch = "x86_64")]
mod amx;
mod attention;
mod attention_gradient;
mod cpu;
mod fp32;
mod lanes;
mod layout;
mod matrix;
mod memory;
mod paged;
mod product;
mod rows;
mod softmax;
mod threads;

pub use attention::{Heads, Queries};
pub use attention_gradient::{Attended, AttentionGradient};
pub use cpu::{Bf16, Kernels, WIDTH_STEP};
pub use fp32::Fp32Kernels;
pub use matrix::Matrix;
pub use memory::Memory;
pub use paged::{PAGE_TOKENS, PageTile, Pages};
