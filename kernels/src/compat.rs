//! What earlier releases exported.
#![expect(deprecated)]

use crate::fp32::Fp32Kernels;
use crate::threads::in_parallel;

/// One token's heads that share keys, and all that they see, each `[count, size]`.
#[deprecated(note = "use `Fp32Kernels::attend_pages`")]
pub struct Attending<'a> {
    pub queries: &'a [f32],
    /// A row for each token, the present one too.
    pub keys: &'a [f32],
    pub values: &'a [f32],
    /// Gets a row for each head.
    pub out: &'a mut [f32],
}

impl Fp32Kernels {
    #[deprecated(note = "use `attend_pages`")]
    pub fn attend<'a>(self, size: usize, all: impl Iterator<Item = Attending<'a>> + Send) {
        in_parallel(all, |Attending { queries, keys, values, out }| {
            let sights = vec![usize::MAX; queries.len() / size];
            let partial = self.attend_blocks(size, queries, &sights, [[keys, values]].into_iter());
            for (at, out) in out.iter_mut().enumerate() {
                *out = partial.sums[at] / partial.state[at / size].1;
            }
        });
    }
}
