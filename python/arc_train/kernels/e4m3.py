"""Converts to and from FP8 (E4M3) with integer and fp16 arithmetic, which every GPU has.

E4M3 has a sign, four exponent bits and three fraction bits. Put into the sign and the next-highest
bits of an fp16, they give the same number divided by 256, subnormal numbers included.
"""

import triton
import triton.language as tl

from .launch import Tile

LARGEST = tl.constexpr(448)


def has_conversions() -> bool:
    """Whether kernels are compiled for a GPU that converts E4M3 itself: sm_89 or later."""
    if triton.knobs.runtime.interpret:
        return False
    return bool(triton.runtime.driver.active.get_current_target().arch >= 89)


@triton.jit
def round_to_fraction_bits(values: Tile, BITS: tl.constexpr, SMALLEST_NORMAL: tl.constexpr) -> Tile:
    """Rounds fp32 to the nearest number of a narrower format, ties to even. A GPU's cast rounds
    this way by itself, but the interpreter's cast does not."""
    # The exponent bits alone give the power of two at or below the magnitude.
    power = (values.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    # Adding `shift` pushes all but `BITS` fraction bits out of an fp32 number. Below a format's
    # smallest normal number, its spacing stays the same.
    shift = tl.maximum(power, SMALLEST_NORMAL) * (1.5 * 2 ** (23 - BITS))
    return (values + shift) - shift


@triton.jit
def round_to_e4m3(values: Tile) -> Tile:
    return round_to_fraction_bits(values, 3, 1 / 64)


@triton.jit
def encode(values: Tile) -> Tile:
    """The bytes of the nearest E4M3 numbers. `values` are fp32, and below 464 in magnitude."""
    half = (round_to_e4m3(tl.abs(values)) * (1 / 256)).to(tl.float16)
    magnitude = (half.to(tl.int16, bitcast=True).to(tl.int32) >> 7) & 0x7F
    sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (sign | magnitude).to(tl.uint8)


@triton.jit
def decode(codes: Tile, DTYPE: tl.constexpr, HAS_CONVERSIONS: tl.constexpr) -> Tile:
    """The finite numbers that the bytes `codes` stand for, which bf16 and fp32 hold exactly."""
    if HAS_CONVERSIONS:
        numbers = codes.to(tl.float8e4nv, bitcast=True).to(DTYPE)
    else:
        wide = codes.to(tl.uint16)
        bits = ((wide & 0x80) << 8) | ((wide & 0x7F) << 7)
        numbers = (bits.to(tl.float16, bitcast=True).to(tl.float32) * 256).to(DTYPE)
    return numbers
