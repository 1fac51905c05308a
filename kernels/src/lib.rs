//! Kernels for CPUs with AVX-512 and bf16 instructions, where libtorch's own are several times
//! slower than the hardware allows: attention, the sampler's products, and the passes between.
//! For CPUs with only AVX2, there are those of a sampler's step in fp32.
//!
//! Each has a twin made of libtorch's operators in `arc_ops`, which the tests hold it to.
//! This crate deals in slices, and knows nothing of tensors or models.

mod aligned;
mod attention;
mod attention_gradient;
mod fp32;
mod lanes;
mod matrix;
mod memory;
mod product;
mod rows;
mod threads;

pub use attention::{Heads, Queries};
pub use attention_gradient::{Attended, AttentionGradient};
pub use fp32::{Attending, Fp32Kernels};
pub use matrix::Matrix;
pub use memory::Memory;

/// A number's upper 16 bits as an `f32`.
pub type Bf16 = u16;

/// Widths must be multiples of this.
pub const WIDTH_STEP: usize = 32;

/// Proof that this CPU can run the kernels.
#[derive(Clone, Copy, Debug)]
pub struct Kernels(());

impl Kernels {
    /// `None` on a CPU without the instructions.
    pub fn detect() -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx512bf16")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
        {
            return Some(Self(()));
        }
        None
    }
}
