//! Sixteen numbers at once. Only code that a [`crate::kernels::Kernels`] runs may use these, and it must be
//! inlined there to be quick, so hot code has plain loops and no closures.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::ops::{Add, Div, Mul, Sub};

use crate::kernels::cpu::Bf16;

pub(crate) const LANES: usize = 16;

#[cfg(target_arch = "x86_64")]
type Raw = __m512;
#[cfg(not(target_arch = "x86_64"))]
type Raw = ();

macro_rules! x86 {
    ($($code:tt)*) => {{
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the CPU has the instructions, or there would be no `Kernels` to have come here
        // through. Each pointer is to a slice whose length has just been checked.
        unsafe { $($code)* }
        #[cfg(not(target_arch = "x86_64"))]
        unreachable!("no other CPU has kernels")
    }};
}

/// Sixteen `f32`, or for [`Lanes::add_products`] sixteen pairs of bf16.
#[derive(Clone, Copy)]
pub(crate) struct Lanes(Raw);

impl Lanes {
    #[inline(always)]
    pub(crate) fn all(value: f32) -> Self {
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

    #[inline(always)]
    pub(crate) fn widen(from: &[Bf16]) -> Self {
        x86!(
            let halves = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from[..LANES].as_ptr().cast()));
            Self(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(halves)))
        )
    }

    /// Stores them rounded to the nearest bf16.
    #[inline(always)]
    pub(crate) fn narrow(self, to: &mut [Bf16]) {
        x86!(
            to[..LANES].as_mut_ptr().cast::<__m256bh>().write_unaligned(_mm512_cvtneps_pbh(self.0))
        );
    }

    /// Stores each as a pair with its neighbour in `second`.
    #[inline(always)]
    pub(crate) fn narrow_in_pairs(self, second: Self, to: &mut [Bf16]) {
        const ORDER: [u16; 32] = {
            let (mut order, mut i) = ([0; 32], 0);
            while i < 32 {
                order[i] = (i / 2 + i % 2 * LANES) as u16;
                i += 1;
            }
            order
        };
        x86!(
            let both = std::mem::transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(second.0, self.0));
            let paired = _mm512_permutexvar_epi16(_mm512_loadu_si512(ORDER.as_ptr().cast()), both);
            _mm512_storeu_si512(to[..2 * LANES].as_mut_ptr().cast(), paired);
        );
    }

    /// # Safety
    /// There must be 32 numbers at `from`.
    #[inline(always)]
    pub(crate) unsafe fn pairs(from: *const Bf16) -> Self {
        x86!(Self(_mm512_loadu_ps(from.cast())))
    }

    /// The same pair in every lane.
    ///
    /// # Safety
    /// There must be two numbers at `from`.
    #[inline(always)]
    pub(crate) unsafe fn one_pair(from: *const Bf16) -> Self {
        x86!(Self(_mm512_set1_ps(from.cast::<f32>().read_unaligned())))
    }

    /// Adds to each lane the dot product of two pairs.
    #[inline(always)]
    pub(crate) fn add_products(self, a: Self, b: Self) -> Self {
        x86!(
            let (a, b) = (std::mem::transmute::<Raw, __m512bh>(a.0), std::mem::transmute::<Raw, __m512bh>(b.0));
            Self(_mm512_dpbf16_ps(self.0, a, b))
        )
    }

    /// `self * factor + addend`
    #[inline(always)]
    pub(crate) fn mul_add(self, factor: Self, addend: Self) -> Self {
        x86!(Self(_mm512_fmadd_ps(self.0, factor.0, addend.0)))
    }

    /// Two to the power of each, within three millionths.
    #[inline(always)]
    pub(crate) fn exp2(self) -> Self {
        let fraction: Self = x86!(Self(_mm512_reduce_ps::<{ _MM_FROUND_TO_NEG_INF }>(self.0)));
        let mut power = Self::all(0.013_534_2);
        for coefficient in [0.052_011_5, 0.241_442_8, 0.693_003_8, 1.000_002_6] {
            power = power.mul_add(fraction, Self::all(coefficient));
        }
        x86!(Self(_mm512_scalef_ps(power.0, self.0)))
    }

    #[inline(always)]
    pub(crate) fn max(self, other: Self) -> Self {
        x86!(Self(_mm512_max_ps(self.0, other.0)))
    }

    /// Its first `count` lanes, and `others` in the rest.
    #[inline(always)]
    pub(crate) fn first(self, count: usize, others: f32) -> Self {
        let mask = ((1_u32 << count.min(LANES)) - 1) as u16;
        x86!(Self(_mm512_mask_blend_ps(mask, _mm512_set1_ps(others), self.0)))
    }

    #[inline(always)]
    pub(crate) fn sum(self) -> f32 {
        x86!(_mm512_reduce_add_ps(self.0))
    }

    #[inline(always)]
    pub(crate) fn largest(self) -> f32 {
        x86!(_mm512_reduce_max_ps(self.0))
    }
}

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

/// Where the runs of sixteen begin, in so many numbers.
#[inline(always)]
pub(crate) fn starts(count: usize) -> impl Iterator<Item = usize> {
    (0..count.div_ceil(LANES)).map(|run| run * LANES)
}
