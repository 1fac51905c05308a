//! Detects whether this CPU can run the bf16 kernels.

/// The bits of a bfloat16 number, which are the upper 16 bits of the same number as an `f32`.
pub type Bf16 = u16;

/// The kernels accept only rows whose width is a multiple of this.
pub const WIDTH_STEP: usize = 32;

/// Proof that this CPU has AVX-512 with bf16 instructions. The bf16 kernels are methods of this
/// type, so they cannot be called on any other CPU.
#[derive(Clone, Copy, Debug)]
pub struct Kernels(());

impl Kernels {
    /// Returns `None` on a CPU without the instructions.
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
