//! The softmax over the vocabulary: log-probabilities and entropies with their gradients, and token
//! sampling. Each kernel works row by row, whereas libtorch's operators would go over the whole
//! matrix many times.
//!
//! Logits are scaled by `log2(e)`, so that the exponentials are to the base 2. All results are
//! converted back to natural logarithms.

use std::f32::consts::LOG2_E;

use crate::kernels::cpu::{Bf16, Kernels};
use crate::kernels::lanes::{LANES, Lanes, lane_offsets};
use crate::kernels::threads::parallel_for;

/// The softmax's denominator is summed in chunks of this many logits. Sampling first picks a chunk,
/// and then a token within the chunk.
const CHUNK: usize = 256;

/// The denominator of one row's softmax. A token's weight is `2^(logit * scale - max)`.
#[derive(Clone, Copy)]
struct Normaliser {
    /// The largest scaled logit.
    max: f32,
    /// The sum of all weights.
    total: f32,
}

impl Kernels {
    /// Sets `logprobs`, `[N]`, to the log-probability of each row's target. `logits`,
    /// `[N, vocabulary]`, is overwritten with the gradient of those log-probabilities.
    pub fn score(self, logits: &mut [Bf16], targets: &[i64], logprobs: &mut [f32]) {
        let vocabulary = logits.len() / targets.len();
        let rows = logits.chunks_mut(vocabulary).zip(targets).zip(logprobs);
        parallel_for!(self, rows, |((logits, &target), logprob)| {
            *logprob = score_row(logits, target as usize);
        });
    }

    /// Sets `scores`, `[N, 2]`, to the log-probability of each row's target and the row's entropy.
    /// `weights` is `[N, 2]` too, and each row of `logits` is overwritten with the gradient of
    /// `weights[0] * log-probability + weights[1] * entropy`.
    pub fn score_with_entropy(
        self,
        logits: &mut [Bf16],
        targets: &[i64],
        weights: &[f32],
        scores: &mut [f32],
    ) {
        let vocabulary = logits.len() / targets.len();
        let inputs = logits.chunks_mut(vocabulary).zip(targets);
        let rows = inputs.zip(weights.chunks(2)).zip(scores.chunks_mut(2));
        parallel_for!(self, rows, |(((logits, &target), weights), scores)| {
            let row_scores =
                score_row_with_entropy(logits, target as usize, weights[0], weights[1]);
            scores.copy_from_slice(&row_scores);
        });
    }

    /// Samples one token from each row of `logits`, `[N, vocabulary]`, and returns its id and
    /// log-probability. The token is the one at which the cumulative probability passes the row's
    /// `uniform` number.
    pub fn draw(self, logits: &[Bf16], temperature: f32, uniform: &[f32]) -> Vec<(u32, f32)> {
        let vocabulary = logits.len() / uniform.len();
        let scale = LOG2_E / temperature;
        let mut sampled = vec![(0, 0.0); uniform.len()];
        let rows = logits.chunks(vocabulary).zip(uniform).zip(&mut sampled);
        parallel_for!(self, rows, |((logits, &uniform), sampled)| {
            *sampled = sample_row(logits, scale, uniform);
        });
        sampled
    }
}

/// Returns the target's log-probability, and overwrites the logits with its gradient, which is
/// `one_hot(target) - p`.
#[inline(always)]
fn score_row(logits: &mut [Bf16], target: usize) -> f32 {
    let Normaliser { max, total } = normaliser(logits, LOG2_E, &mut []);
    let log2_sum = max + total.log2();
    let logprob = bf16_to_f32(logits[target]) - log2_sum / LOG2_E;

    let scale = Lanes::splat(LOG2_E);
    let shift = Lanes::splat(-log2_sum);
    for i in lane_offsets(logits.len()) {
        let p = Lanes::load_bf16(&logits[i..]).mul_add(scale, shift).exp2();
        (Lanes::splat(0.0) - p).store_bf16(&mut logits[i..]);
    }
    // `exp_m1` keeps the target's `1 - p` accurate when `p` is near 1.
    logits[target] = f32_to_bf16(-logprob.exp_m1());
    logprob
}

/// Returns the target's log-probability and the entropy, and overwrites the logits with the
/// gradient of their weighted sum.
#[inline(always)]
fn score_row_with_entropy(
    logits: &mut [Bf16],
    target: usize,
    logprob_weight: f32,
    entropy_weight: f32,
) -> [f32; 2] {
    let Normaliser { max, total } = normaliser(logits, LOG2_E, &mut []);
    let logprob = bf16_to_f32(logits[target]) - (max + total.log2()) / LOG2_E;

    let scale = Lanes::splat(LOG2_E);
    let shift = Lanes::splat(-max - total.log2());
    let mut p_log2_p = Lanes::splat(0.0);
    for i in lane_offsets(logits.len()) {
        let log2_p = Lanes::load_bf16(&logits[i..]).mul_add(scale, shift);
        p_log2_p = log2_p.exp2().mul_add(log2_p, p_log2_p);
    }
    let entropy = -p_log2_p.reduce_sum() / LOG2_E;

    // The entropy's gradient is -p * (log p + entropy). Except at the target, the log-probability's
    // gradient is -p. Their weighted sum is p * (slope * log2(p) + offset).
    let slope = Lanes::splat(-entropy_weight / LOG2_E);
    let offset = Lanes::splat(-logprob_weight - entropy_weight * entropy);
    for i in lane_offsets(logits.len()) {
        let log2_p = Lanes::load_bf16(&logits[i..]).mul_add(scale, shift);
        (log2_p.exp2() * log2_p.mul_add(slope, offset)).store_bf16(&mut logits[i..]);
    }

    // At the target, the log-probability's gradient is 1 - p.
    let entropy_term = entropy_weight * logprob.exp() * (logprob + entropy);
    logits[target] = f32_to_bf16(-logprob_weight * logprob.exp_m1() - entropy_term);
    [logprob, entropy]
}

/// Returns a sampled token's id and log-probability. `scale` is `log2(e) / temperature`.
#[inline(always)]
fn sample_row(logits: &[Bf16], scale: f32, uniform: f32) -> (u32, f32) {
    let mut chunk_totals = vec![0.0; logits.len().div_ceil(CHUNK)];
    let Normaliser { max, total } = normaliser(logits, scale, &mut chunk_totals);
    let (chunk, point_in_chunk) = locate(chunk_totals.iter().copied(), uniform * total);

    let exponent = |logit: Bf16| bf16_to_f32(logit) * scale - max;
    let chunk_logits = logits[chunk * CHUNK..].iter().take(CHUNK);
    let weights = chunk_logits.map(|&logit| exponent(logit).exp2());
    let (index_in_chunk, _) = locate(weights, point_in_chunk);

    let id = chunk * CHUNK + index_in_chunk;
    let logprob = (exponent(logits[id]) - total.log2()) / LOG2_E;
    (id as u32, logprob)
}

/// Computes a row's [`Normaliser`]. `chunk_totals` gets each chunk's share of the total, and may be
/// empty if the caller does not need those.
#[inline(always)]
fn normaliser(logits: &[Bf16], scale: f32, chunk_totals: &mut [f32]) -> Normaliser {
    let mut largest = Lanes::splat(f32::MIN);
    for i in lane_offsets(logits.len()) {
        largest = largest.max(Lanes::load_bf16(&logits[i..]));
    }
    let max = largest.reduce_max() * scale;

    let mut total = 0.0;
    for (index, chunk) in logits.chunks(CHUNK).enumerate() {
        let mut sum = Lanes::splat(0.0);
        for i in lane_offsets(chunk.len()) {
            let logit = Lanes::load_bf16(&chunk[i..]);
            sum = sum + logit.mul_add(Lanes::splat(scale), Lanes::splat(-max)).exp2();
        }
        let chunk_total = sum.reduce_sum();
        total += chunk_total;
        if let Some(entry) = chunk_totals.get_mut(index) {
            *entry = chunk_total;
        }
    }
    Normaliser { max, total }
}

/// Lays `weights` end to end, and returns the index of the weight that contains `point`, and how
/// far into that weight the point lies. If rounding has pushed the point past all weights, the
/// result is the middle of the heaviest weight.
fn locate(weights: impl Iterator<Item = f32>, mut point: f32) -> (usize, f32) {
    let mut heaviest_index = 0;
    let mut heaviest_weight = 0.0;
    for (index, weight) in weights.enumerate() {
        if point < weight {
            return (index, point);
        }
        point -= weight;
        if weight > heaviest_weight {
            heaviest_index = index;
            heaviest_weight = weight;
        }
    }
    (heaviest_index, heaviest_weight / 2.0)
}

fn bf16_to_f32(number: Bf16) -> f32 {
    f32::from_bits(u32::from(number) << 16)
}

/// Rounds with the same instruction as [`Lanes::store_bf16`].
#[inline(always)]
fn f32_to_bf16(number: f32) -> Bf16 {
    let mut rounded = [0; LANES];
    Lanes::splat(number).store_bf16(&mut rounded);
    rounded[0]
}
