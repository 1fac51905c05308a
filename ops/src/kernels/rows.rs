//! Passes over rows. Each reads and writes its numbers once, where libtorch's operators would go
//! over them five to fifteen times.

use std::f32::consts::LOG2_E;

use crate::kernels::cpu::{Bf16, Kernels};
use crate::kernels::lanes::{Lanes, starts};
use crate::kernels::threads::each;

/// About so many numbers are one piece of work.
const PIECE: usize = 1 << 14;

/// Runs the block for each row of `out`, with its number.
macro_rules! each_row {
    ($kernels:expr, $all:expr, $width:expr, |$row:ident, $out:ident| $work:block) => {
        let (width, rows) = ($width, PIECE.div_ceil($width));
        each!($kernels, $all.chunks_mut(rows * width).enumerate(), |(piece, out)| {
            for ($row, $out) in (piece * rows..).zip(out.chunks_mut(width)) {
                $work
            }
        })
    };
}

impl Kernels {
    /// RMS norm of rows as wide as `weight`.
    pub fn norm(self, x: &[Bf16], weight: &[Bf16], epsilon: f32, out: &mut [Bf16]) {
        let width = weight.len();
        each_row!(self, out, width, |row, out| {
            let x = &x[row * width..][..width];
            let shrink = Lanes::all(inverse_rms(x, epsilon));
            for at in starts(width) {
                (Lanes::widen(&x[at..]) * shrink * Lanes::widen(&weight[at..]))
                    .narrow(&mut out[at..]);
            }
        });
    }

    /// The gradient of `x` from that of [`Kernels::norm`]'s result.
    pub fn norm_gradient(
        self,
        x: &[Bf16],
        weight: &[Bf16],
        epsilon: f32,
        upstream: &[Bf16],
        out: &mut [Bf16],
    ) {
        let width = weight.len();
        each_row!(self, out, width, |row, out| {
            let (x, upstream) = (&x[row * width..][..width], &upstream[row * width..]);
            let (shrink, mut along) = (inverse_rms(x, epsilon), Lanes::all(0.0));
            for at in starts(width) {
                let slope = Lanes::widen(&upstream[at..]) * Lanes::widen(&weight[at..]);
                along = slope.mul_add(Lanes::widen(&x[at..]), along);
            }
            let pull = Lanes::all(-along.sum() * shrink * shrink / width as f32);
            for at in starts(width) {
                let slope = Lanes::widen(&upstream[at..]) * Lanes::widen(&weight[at..]);
                (Lanes::widen(&x[at..]).mul_add(pull, slope) * Lanes::all(shrink))
                    .narrow(&mut out[at..]);
            }
        });
    }

    /// `silu(gate) * up`, from rows that hold `width` of the one and then of the other.
    pub fn gate(self, gate_up: &[Bf16], width: usize, out: &mut [Bf16]) {
        each_row!(self, out, width, |row, out| {
            let (gate, up) = gate_up[2 * row * width..].split_at(width);
            for at in starts(width) {
                let gate = Lanes::widen(&gate[at..]);
                (gate * sigmoid(gate) * Lanes::widen(&up[at..])).narrow(&mut out[at..]);
            }
        });
    }

    /// The gradient of `gate_up` from that of [`Kernels::gate`]'s result.
    pub fn gate_gradient(
        self,
        gate_up: &[Bf16],
        width: usize,
        upstream: &[Bf16],
        out: &mut [Bf16],
    ) {
        each_row!(self, out, 2 * width, |row, out| {
            let (gate, up) = gate_up[2 * row * width..].split_at(width);
            for at in starts(width) {
                let (gate, upstream) =
                    (Lanes::widen(&gate[at..]), Lanes::widen(&upstream[row * width + at..]));
                let (share, one) = (sigmoid(gate), Lanes::all(1.0));
                let slope = share * gate.mul_add(one - share, one);
                (upstream * Lanes::widen(&up[at..]) * slope).narrow(&mut out[at..]);
                (upstream * gate * share).narrow(&mut out[width + at..]);
            }
        });
    }

    /// The rotary embedding of `[T, heads, size]`. `cos` and `signed_sin` are `[T, size]`.
    pub fn rotate(
        self,
        x: &[Bf16],
        [cos, signed_sin]: [&[Bf16]; 2],
        size: usize,
        out: &mut [Bf16],
    ) {
        let (width, half) = (x.len() / cos.len() * size, size / 2);
        each_row!(self, out, width, |row, out| {
            let (cos, signed_sin) = (&cos[row * size..], &signed_sin[row * size..]);
            for (x, out) in x[row * width..].chunks(size).zip(out.chunks_mut(size)) {
                for at in starts(size) {
                    let partner = Lanes::widen(&x[if at < half { at + half } else { at - half }..]);
                    let turned = partner * Lanes::widen(&signed_sin[at..]);
                    Lanes::widen(&x[at..])
                        .mul_add(Lanes::widen(&cos[at..]), turned)
                        .narrow(&mut out[at..]);
                }
            }
        });
    }

    /// Sets each row's target's log-probability. Its logits become the gradient of that by them.
    pub fn score(self, logits: &mut [Bf16], targets: &[i64], logprobs: &mut [f32]) {
        let width = logits.len() / targets.len();
        each!(self, logits.chunks_mut(width).zip(targets).zip(logprobs), |(
            (logits, &target),
            logprob,
        )| {
            let (peak, total) = normaliser(logits, LOG2_E, &mut []);
            let log_sum = peak + total.log2();
            *logprob = wide(logits[target as usize]) - log_sum / LOG2_E;
            for at in starts(width) {
                let share = Lanes::widen(&logits[at..])
                    .mul_add(Lanes::all(LOG2_E), Lanes::all(-log_sum))
                    .exp2();
                (Lanes::all(0.0) - share).narrow(&mut logits[at..]);
            }
            let mut rounded = [0; 16];
            Lanes::all(-logprob.exp_m1()).narrow(&mut rounded);
            logits[target as usize] = rounded[0];
        });
    }

    /// Sets each row's target's log-probability and its entropy. Its logits become the gradient of
    /// their sum under its two `weights`.
    pub fn score_with_entropy(
        self,
        logits: &mut [Bf16],
        targets: &[i64],
        weights: &[f32],
        scores: &mut [f32],
    ) {
        let width = logits.len() / targets.len();
        let numbers = weights.chunks(2).zip(scores.chunks_mut(2));
        each!(self, logits.chunks_mut(width).zip(targets).zip(numbers), |(
            (logits, &target),
            (weights, scores),
        )| {
            let (peak, total) = normaliser(logits, LOG2_E, &mut []);
            let (scale, shift) = (Lanes::all(LOG2_E), Lanes::all(-peak - total.log2()));
            let mut sum = Lanes::all(0.0);
            for at in starts(width) {
                let bits = Lanes::widen(&logits[at..]).mul_add(scale, shift);
                sum = bits.exp2().mul_add(bits, sum);
            }
            let logprob = wide(logits[target as usize]) - (peak + total.log2()) / LOG2_E;
            let entropy = -sum.sum() / LOG2_E;
            scores.copy_from_slice(&[logprob, entropy]);
            // The entropy's gradient is -p (log p + entropy).
            let slope = Lanes::all(-weights[1] / LOG2_E);
            let offset = Lanes::all(-weights[0] - weights[1] * entropy);
            for at in starts(width) {
                let bits = Lanes::widen(&logits[at..]).mul_add(scale, shift);
                (bits.exp2() * bits.mul_add(slope, offset)).narrow(&mut logits[at..]);
            }
            let of_entropy = weights[1] * logprob.exp() * (logprob + entropy);
            let mut rounded = [0; 16];
            Lanes::all(-weights[0] * logprob.exp_m1() - of_entropy).narrow(&mut rounded);
            logits[target as usize] = rounded[0];
        });
    }

    /// For each row, the token at which the cumulative probability passes its `uniform` number,
    /// and that token's log-probability.
    pub fn draw(self, logits: &[Bf16], temperature: f32, uniform: &[f32]) -> Vec<(u32, f32)> {
        let (width, scale) = (logits.len() / uniform.len(), LOG2_E / temperature);
        let mut drawn = vec![(0, 0.0); uniform.len()];
        each!(self, logits.chunks(width).zip(uniform).zip(&mut drawn), |(
            (logits, &uniform),
            drawn,
        )| {
            let mut stretches = vec![0.0; width.div_ceil(STRETCH)];
            let (peak, total) = normaliser(logits, scale, &mut stretches);
            let (stretch, left) = find(stretches.iter().copied(), uniform * total);
            let exponent = |logit: &Bf16| wide(*logit) * scale - peak;
            let within = logits[stretch * STRETCH..].iter().take(STRETCH);
            let id = stretch * STRETCH + find(within.map(|logit| exponent(logit).exp2()), left).0;
            *drawn = (id as u32, (exponent(&logits[id]) - total.log2()) / LOG2_E);
        });
        drawn
    }
}

/// The logits whose weights are summed together.
const STRETCH: usize = 256;

/// The largest scaled logit, and the sum of two to the power of each one's distance from that.
/// `stretches` gets the parts of the sum, if it has room.
#[inline(always)]
fn normaliser(logits: &[Bf16], scale: f32, stretches: &mut [f32]) -> (f32, f32) {
    let mut largest = Lanes::all(f32::MIN);
    for at in starts(logits.len()) {
        largest = largest.max(Lanes::widen(&logits[at..]));
    }
    let (peak, mut total) = (largest.largest() * scale, 0.0);
    for (index, logits) in logits.chunks(STRETCH).enumerate() {
        let mut sum = Lanes::all(0.0);
        for at in starts(logits.len()) {
            sum = sum
                + Lanes::widen(&logits[at..]).mul_add(Lanes::all(scale), Lanes::all(-peak)).exp2();
        }
        total += sum.sum();
        if let Some(stretch) = stretches.get_mut(index) {
            *stretch = sum.sum();
        }
    }
    (peak, total)
}

/// The weight within which `point` lies, and how far into it. If rounding has taken the point
/// past them all, that is the heaviest.
fn find(weights: impl Iterator<Item = f32>, mut point: f32) -> (usize, f32) {
    let mut heaviest = (0, 0.0);
    for (index, weight) in weights.enumerate() {
        if point < weight {
            return (index, point);
        }
        point -= weight;
        heaviest = if weight > heaviest.1 { (index, weight) } else { heaviest };
    }
    (heaviest.0, heaviest.1 / 2.0)
}

#[inline(always)]
fn inverse_rms(x: &[Bf16], epsilon: f32) -> f32 {
    let mut squares = Lanes::all(0.0);
    for at in starts(x.len()) {
        squares = Lanes::widen(&x[at..]).mul_add(Lanes::widen(&x[at..]), squares);
    }
    (squares.sum() / x.len() as f32 + epsilon).sqrt().recip()
}

#[inline(always)]
fn sigmoid(x: Lanes) -> Lanes {
    Lanes::all(1.0) / (Lanes::all(1.0) + (x * Lanes::all(-LOG2_E)).exp2())
}

fn wide(number: Bf16) -> f32 {
    f32::from_bits(u32::from(number) << 16)
}
