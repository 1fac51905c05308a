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
