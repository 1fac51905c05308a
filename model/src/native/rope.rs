use std::f64::consts::TAU;

use tch::{Kind, Tensor};

use crate::config::ModelConfig;
use crate::positions::{FAST_TURNS, SLOW_TURNS};
use crate::runtime::Runtime;

/// The rotary embedding of a run of tokens, `[T, D / 2]` each. It is fp32, as in transformers.
pub(crate) fn cos_and_sin(
    config: &ModelConfig,
    runtime: Runtime,
    positions: impl IntoIterator<Item = usize>,
) -> [Tensor; 2] {
    let pairs = Tensor::arange(config.head_dim / 2, (Kind::Float, runtime.device));
    let exponents = &pairs * 2.0 / config.head_dim as f64;
    let mut frequencies = Tensor::pow_scalar(config.rope_theta, &exponents).reciprocal();
    let mut magnitude = 1.0;
    if let Some(yarn) = config.yarn {
        let (slowed, share) = (&frequencies / yarn.factor, yarn_share(config, &pairs));
        frequencies = frequencies.lerp_tensor(&slowed, &share);
        magnitude += 0.1 * yarn.factor.ln();
    }
    if let Some(scaling) = config.llama3_scaling {
        let turns = &frequencies * (scaling.original_max_position_embeddings / TAU);
        let (low, high) = (scaling.low_freq_factor, scaling.high_freq_factor);
        let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
        frequencies = (&frequencies / scaling.factor).lerp_tensor(&frequencies, &kept);
    }
    let angles = runtime.indices(positions).to_kind(Kind::Float).unsqueeze(1) * frequencies;
    [angles.cos() * magnitude, angles.sin() * magnitude]
}

/// How far each pair is slowed, from 0 to 1.
fn yarn_share(config: &ModelConfig, pairs: &Tensor) -> Tensor {
    let (size, original) = (config.head_dim as f64, config.original_positions() as f64);
    let pair_that_turns =
        |turns: f64| size / 2.0 * (original / (turns * TAU)).log(config.rope_theta);
    let first = pair_that_turns(FAST_TURNS).floor().max(0.0);
    let last = pair_that_turns(SLOW_TURNS).ceil().min(size - 1.0);
    ((pairs - first) / (last - first).max(1e-3)).clamp(0.0, 1.0)
}
