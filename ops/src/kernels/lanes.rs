//! [`Lanes`], an AVX-512 register of sixteen numbers.
//!
//! Only code that runs inside [`crate::kernels::Kernels::parallel_for`] may use it, because only
//! there are the instructions known to exist. Such code is fast only if it is inlined into that
//! call, so it uses plain loops and `#[inline(always)]` functions, and no closures.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::ops::{Add, Div, Mul, Sub};

use crate::kernels::cpu::Bf16;

pub(crate) const LANES: usize = 16;

#[cfg(target_arch = "x86_64")]
type Raw = __m512;
#[cfg(not(target_arch = "x86_64"))]
type Raw = ();

/// Runs intrinsics on x86-64, and is unreachable on any other architecture.
macro_rules! x86 {
    ($($code:tt)*) => {{
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the CPU has the instructions, since this code is reached only through a
        // `Kernels`. Each pointer is to a slice whose length has just been checked, or the caller
        // vouches for it.
        unsafe { $($code)* }
        #[cfg(not(target_arch = "x86_64"))]
        unreachable!("no other CPU has kernels")
    }};
}

/// Sixteen `f32`s. As a factor of [`Lanes::add_dot_products`], it holds sixteen pairs of bf16
/// instead.
///
/// Loads and stores use the start of their slice, and panic if the slice is too short.
#[derive(Clone, Copy)]
pub(crate) struct Lanes(Raw);

impl Lanes {
    /// The same value in every lane.
    #[inline(always)]
    pub(crate) fn splat(value: f32) -> Self {
        x86!(Self(_mm512_set1_ps(value)))
    }

    #[inline(always)]
    pub(crate) fn load(from: &[f32]) -> Self {
        x86!(Self(_mm512_loadu_ps(from[..LANES].as_ptr())))
    }

    #[inline(always)]
    pub(crate) fn store(self, to: &mut [f32]) {
        x86!(_mm512_storeu_ps(to[..LANES].as_mut_ptr(), self.0));
    }

    /// Loads sixteen bf16 numbers as `f32`s.
    #[inline(always)]
    pub(crate) fn load_bf16(from: &[Bf16]) -> Self {
        x86!(
            let halves = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from[..LANES].as_ptr().cast()));
            Self(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(halves)))
        )
    }

    /// Stores the lanes, each rounded to the nearest bf16.
    #[inline(always)]
    pub(crate) fn store_bf16(self, to: &mut [Bf16]) {
        x86!(
            to[..LANES].as_mut_ptr().cast::<__m256bh>().write_unaligned(_mm512_cvtneps_pbh(self.0))
        );
    }

    /// Stores 32 bf16 numbers, interleaved: `self[0], second[0], self[1], second[1], ..`.
    #[inline(always)]
    pub(crate) fn store_bf16_interleaved(self, second: Self, to: &mut [Bf16]) {
        const ORDER: [u16; 32] = {
            let mut order = [0; 32];
            let mut i = 0;
            while i < 32 {
                order[i] = (i / 2 + i % 2 * LANES) as u16;
                i += 1;
            }
            order
        };
        x86!(
            let rounded = _mm512_cvtne2ps_pbh(second.0, self.0);
            let end_to_end = std::mem::transmute::<__m512bh, __m512i>(rounded);
            let order = _mm512_loadu_si512(ORDER.as_ptr().cast());
            let interleaved = _mm512_permutexvar_epi16(order, end_to_end);
            _mm512_storeu_si512(to[..2 * LANES].as_mut_ptr().cast(), interleaved);
        );
    }

    /// Loads sixteen pairs of bf16, as they are.
    ///
    /// # Safety
    /// There must be 32 numbers at `from`.
    #[inline(always)]
    pub(crate) unsafe fn load_pairs(from: *const Bf16) -> Self {
        x86!(Self(_mm512_loadu_ps(from.cast())))
    }

    /// Loads one pair of bf16 into every lane.
    ///
    /// # Safety
    /// There must be two numbers at `from`.
    #[inline(always)]
    pub(crate) unsafe fn splat_pair(from: *const Bf16) -> Self {
        x86!(Self(_mm512_set1_ps(from.cast::<f32>().read_unaligned())))
    }

    /// Adds to each lane the dot product of that lane's pair in `a` with its pair in `b`.
    #[inline(always)]
    pub(crate) fn add_dot_products(self, a: Self, b: Self) -> Self {
        x86!(
            let a = std::mem::transmute::<Raw, __m512bh>(a.0);
            let b = std::mem::transmute::<Raw, __m512bh>(b.0);
            Self(_mm512_dpbf16_ps(self.0, a, b))
        )
    }

    /// `self * factor + addend`
    #[inline(always)]
    pub(crate) fn mul_add(self, factor: Self, addend: Self) -> Self {
        x86!(Self(_mm512_fmadd_ps(self.0, factor.0, addend.0)))
    }

    /// Two to the power of each lane, with a relative error of at most three millionths.
    #[inline(always)]
    pub(crate) fn exp2(self) -> Self {
        // 2^x = 2^fraction * 2^floor(x). A polynomial gives the first factor, and `scalef` the
        // second.
        let fraction: Self = x86!(Self(_mm512_reduce_ps::<{ _MM_FROUND_TO_NEG_INF }>(self.0)));
        let mut power = Self::splat(0.013_534_2);
        for coefficient in [0.052_011_5, 0.241_442_8, 0.693_003_8, 1.000_002_6] {
            power = power.mul_add(fraction, Self::splat(coefficient));
        }
        x86!(Self(_mm512_scalef_ps(power.0, self.0)))
    }

    #[inline(always)]
    pub(crate) fn max(self, other: Self) -> Self {
        x86!(Self(_mm512_max_ps(self.0, other.0)))
    }

    /// Keeps the first `count` lanes, and sets the other lanes to `fill`.
    #[inline(always)]
    pub(crate) fn keep_first(self, count: usize, fill: f32) -> Self {
        let mask = ((1_u32 << count.min(LANES)) - 1) as u16;
        x86!(Self(_mm512_mask_blend_ps(mask, _mm512_set1_ps(fill), self.0)))
    }

    /// The sum of all lanes.
    #[inline(always)]
    pub(crate) fn reduce_sum(self) -> f32 {
        x86!(_mm512_reduce_add_ps(self.0))
    }

    /// The largest of all lanes.
    #[inline(always)]
    pub(crate) fn reduce_max(self) -> f32 {
        x86!(_mm512_reduce_max_ps(self.0))
    }
}

/// Implements an arithmetic operator lane by lane.
macro_rules! operator {
    ($name:ident, $method:ident, $instruction:ident) => {
        impl $name for Lanes {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                x86!(Self($instruction(self.0, other.0)))
            }
        }
    };
}

operator!(Add, add, _mm512_add_ps);
operator!(Sub, sub, _mm512_sub_ps);
operator!(Mul, mul, _mm512_mul_ps);
operator!(Div, div, _mm512_div_ps);

/// The offsets 0, 16, 32, .. of the vectors that cover `count` numbers.
#[inline(always)]
pub(crate) fn lane_offsets(count: usize) -> impl Iterator<Item = usize> {
    (0..count.div_ceil(LANES)).map(|vector| vector * LANES)
}
