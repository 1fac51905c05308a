use tch::{Kind, Tensor};

use crate::config::ModelConfig;
use crate::runtime::Runtime;

/// The rotary embedding of a run of tokens. Angles are computed in fp32, as transformers does.
pub(crate) struct Rope {
    /// `[T, 1, D]`
    cos: Tensor,
    /// `[T, 1, D]`, with the first half negated.
    signed_sin: Tensor,
}

impl Rope {
    pub(crate) fn new(
        config: &ModelConfig,
        runtime: Runtime,
        positions: impl IntoIterator<Item = usize>,
    ) -> Self {
        let steps = Tensor::arange_start_step(0, config.head_dim, 2, (Kind::Float, runtime.device));
        let frequencies =
            Tensor::pow_scalar(config.rope_theta, &(steps / config.head_dim as f64)).reciprocal();
        let angles = runtime.indices(positions).to_kind(Kind::Float).view([-1, 1, 1]) * frequencies;
        let (cos, sin) = (angles.cos(), angles.sin());
        Self {
            cos: Tensor::cat(&[&cos, &cos], -1).to_kind(runtime.kind),
            signed_sin: Tensor::cat(&[&-&sin, &sin], -1).to_kind(runtime.kind),
        }
    }

    /// Rotates `[T, heads, D]`.
    pub(crate) fn apply(&self, x: &Tensor) -> Tensor {
        let halves = x.chunk(2, -1);
        (x * &self.cos).addcmul(&Tensor::cat(&[&halves[1], &halves[0]], -1), &self.signed_sin)
    }
}
