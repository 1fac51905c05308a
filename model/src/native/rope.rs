//! The angles of the rotary position embedding (RoPE), with YaRN or Llama 3's scaling.
//! `positions.rs` describes the settings of both.

use std::f64::consts::TAU;

use tch::{Kind, Tensor};

use crate::config::ModelConfig;
use crate::positions::{FAST_TURNS, SLOW_TURNS};
use crate::runtime::Runtime;

/// The cosine and sine of each token's angle in each pair of a head's dimensions. Both are
/// `[T, D / 2]`, and in fp32 as in transformers.
pub(crate) struct Rotation {
    pub(crate) cos: Tensor,
    pub(crate) sin: Tensor,
}

pub(crate) fn rotation(
    config: &ModelConfig,
    runtime: Runtime,
    positions: impl IntoIterator<Item = usize>,
) -> Rotation {
    let pairs = Tensor::arange(config.head_dim / 2, (Kind::Float, runtime.device)); // [D / 2]
    let exponents = &pairs * 2.0 / config.head_dim as f64;
    let mut frequencies = Tensor::pow_scalar(config.rope_theta, &exponents).reciprocal();
    let mut magnitude = 1.0;

    if let Some(yarn) = config.yarn {
        let slowed = &frequencies / yarn.factor;
        let slowed_share = yarn_ramp(config, &pairs);
        frequencies = frequencies.lerp_tensor(&slowed, &slowed_share);
        // YaRN's attention factor.
        magnitude += 0.1 * yarn.factor.ln();
    }

    if let Some(scaling) = config.llama3_scaling {
        let turns = &frequencies * (scaling.original_max_position_embeddings / TAU);
        let low = scaling.low_freq_factor;
        let high = scaling.high_freq_factor;
        let kept_share = ((turns - low) / (high - low)).clamp(0.0, 1.0);
        frequencies = (&frequencies / scaling.factor).lerp_tensor(&frequencies, &kept_share);
    }

    let angles = runtime.indices(positions).to_kind(Kind::Float).unsqueeze(1) * frequencies;
    Rotation { cos: angles.cos() * magnitude, sin: angles.sin() * magnitude }
}

/// How far YaRN slows each pair, from 0 (not at all) to 1 (by the whole factor): `[D / 2]`.
fn yarn_ramp(config: &ModelConfig, pairs: &Tensor) -> Tensor {
    let head_dim = config.head_dim as f64;
    let original_positions = config.original_positions() as f64;
    // The index of the pair that makes `turns` full turns over the original positions.
    let pair_that_turns =
        |turns: f64| head_dim / 2.0 * (original_positions / (turns * TAU)).log(config.rope_theta);

    let first = pair_that_turns(FAST_TURNS).floor().max(0.0);
    let last = pair_that_turns(SLOW_TURNS).ceil().min(head_dim - 1.0);
    ((pairs - first) / (last - first).max(1e-3)).clamp(0.0, 1.0)
}
