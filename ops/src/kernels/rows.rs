//! The row-wise operations between a layer's matrix products: RMSNorm, SwiGLU and the rotary
//! embedding. Each kernel goes through memory once, whereas libtorch's operators would take five to
//! fifteen passes.

use std::f32::consts::LOG2_E;

use crate::kernels::cpu::{Bf16, Kernels};
use crate::kernels::lanes::{Lanes, lane_offsets};
use crate::kernels::threads::parallel_for;

/// A thread takes whole rows, with about this many elements in all, at a time.
const PIECE_ELEMENTS: usize = 1 << 14;

/// Runs the block in parallel for each row of `$matrix`, with the row's index and its mutable
/// slice.
macro_rules! for_each_row {
    ($kernels:expr, $matrix:expr, $width:expr, |$row:ident, $out:ident| $work:block) => {
        let width = $width;
        let piece_rows = PIECE_ELEMENTS.div_ceil(width);
        let pieces = $matrix.chunks_mut(piece_rows * width).enumerate();
        parallel_for!($kernels, pieces, |(piece_index, piece)| {
            for ($row, $out) in (piece_index * piece_rows..).zip(piece.chunks_mut(width)) {
                $work
            }
        })
    };
}

impl Kernels {
    /// The RMSNorm of `x`, `[T, width]`, where `weight` is `[width]`.
    pub fn norm(self, x: &[Bf16], weight: &[Bf16], epsilon: f32, out: &mut [Bf16]) {
        let width = weight.len();
        for_each_row!(self, out, width, |row, out| {
            let x = &x[row * width..][..width];
            let inverse_rms = Lanes::splat(inverse_rms(x, epsilon));
            for i in lane_offsets(width) {
                let normalised = Lanes::load_bf16(&x[i..]) * inverse_rms;
                (normalised * Lanes::load_bf16(&weight[i..])).store_bf16(&mut out[i..]);
            }
        });
    }

    /// The backward pass of [`Kernels::norm`]: sets `grad_x` from `grad_out`, both `[T, width]`.
    pub fn norm_gradient(
        self,
        x: &[Bf16],
        weight: &[Bf16],
        epsilon: f32,
        grad_out: &[Bf16],
        grad_x: &mut [Bf16],
    ) {
        let width = weight.len();
        for_each_row!(self, grad_x, width, |row, grad_x| {
            let x = &x[row * width..][..width];
            let grad_out = &grad_out[row * width..];
            let inverse_rms = inverse_rms(x, epsilon);

            // With g = grad_out * weight, the gradient is (g - x * mean(g * x) / rms^2) / rms.
            let mut g_dot_x = Lanes::splat(0.0);
            for i in lane_offsets(width) {
                let g = Lanes::load_bf16(&grad_out[i..]) * Lanes::load_bf16(&weight[i..]);
                g_dot_x = g.mul_add(Lanes::load_bf16(&x[i..]), g_dot_x);
            }
            let x_coefficient = -g_dot_x.reduce_sum() * inverse_rms * inverse_rms / width as f32;

            for i in lane_offsets(width) {
                let g = Lanes::load_bf16(&grad_out[i..]) * Lanes::load_bf16(&weight[i..]);
                let grad = Lanes::load_bf16(&x[i..]).mul_add(Lanes::splat(x_coefficient), g);
                (grad * Lanes::splat(inverse_rms)).store_bf16(&mut grad_x[i..]);
            }
        });
    }

    /// SwiGLU: sets `out`, `[T, width]`, to `silu(gate) * up`. Each row of `gate_up`,
    /// `[T, 2 * width]`, holds the gate and then the up projection.
    pub fn gate(self, gate_up: &[Bf16], width: usize, out: &mut [Bf16]) {
        for_each_row!(self, out, width, |row, out| {
            let (gate, up) = gate_up[2 * row * width..].split_at(width);
            for i in lane_offsets(width) {
                let gate = Lanes::load_bf16(&gate[i..]);
                let up = Lanes::load_bf16(&up[i..]);
                (gate * sigmoid(gate) * up).store_bf16(&mut out[i..]);
            }
        });
    }

    /// The backward pass of [`Kernels::gate`]: sets `grad_gate_up`, `[T, 2 * width]`, from
    /// `grad_out`, `[T, width]`.
    pub fn gate_gradient(
        self,
        gate_up: &[Bf16],
        width: usize,
        grad_out: &[Bf16],
        grad_gate_up: &mut [Bf16],
    ) {
        for_each_row!(self, grad_gate_up, 2 * width, |row, grad_row| {
            let (gate, up) = gate_up[2 * row * width..].split_at(width);
            let one = Lanes::splat(1.0);
            for i in lane_offsets(width) {
                let gate = Lanes::load_bf16(&gate[i..]);
                let up = Lanes::load_bf16(&up[i..]);
                let grad_out = Lanes::load_bf16(&grad_out[row * width + i..]);

                let sigmoid = sigmoid(gate);
                let silu_slope = sigmoid * gate.mul_add(one - sigmoid, one);
                (grad_out * up * silu_slope).store_bf16(&mut grad_row[i..]);
                (grad_out * gate * sigmoid).store_bf16(&mut grad_row[width + i..]);
            }
        });
    }

    /// The rotary embedding of `x`, `[T, heads, D]`: `x * cos + swap_halves(x) * signed_sin`. Both
    /// tables are `[T, D]`, and `signed_sin` has one of its halves negated.
    pub fn rotate(
        self,
        x: &[Bf16],
        [cos, signed_sin]: [&[Bf16]; 2],
        head_size: usize,
        out: &mut [Bf16],
    ) {
        let heads = x.len() / cos.len();
        let width = heads * head_size;
        let half = head_size / 2;
        for_each_row!(self, out, width, |token, out| {
            let cos = &cos[token * head_size..];
            let signed_sin = &signed_sin[token * head_size..];
            for (head, out) in x[token * width..].chunks(head_size).zip(out.chunks_mut(head_size)) {
                for i in lane_offsets(head_size) {
                    let partner = if i < half { i + half } else { i - half };
                    let sin_term =
                        Lanes::load_bf16(&head[partner..]) * Lanes::load_bf16(&signed_sin[i..]);
                    let rotated =
                        Lanes::load_bf16(&head[i..]).mul_add(Lanes::load_bf16(&cos[i..]), sin_term);
                    rotated.store_bf16(&mut out[i..]);
                }
            }
        });
    }
}

/// `1 / sqrt(mean(row^2) + epsilon)`
#[inline(always)]
fn inverse_rms(row: &[Bf16], epsilon: f32) -> f32 {
    let mut squares = Lanes::splat(0.0);
    for i in lane_offsets(row.len()) {
        let x = Lanes::load_bf16(&row[i..]);
        squares = x.mul_add(x, squares);
    }
    (squares.reduce_sum() / row.len() as f32 + epsilon).sqrt().recip()
}

#[inline(always)]
fn sigmoid(x: Lanes) -> Lanes {
    let one = Lanes::splat(1.0);
    one / (one + (x * Lanes::splat(-LOG2_E)).exp2())
}
