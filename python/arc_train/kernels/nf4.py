"""Expands NF4 weights. A row of a tile is one block of 64 weights."""

import triton
import triton.language as tl
from torch import Tensor

from .launch import TILE, Pointer, Scalar, load_fp32, operator, program_rows


@triton.jit(do_not_specialize=["blocks"])
def _expand_nf4(
    codes: Pointer, scales: Pointer, levels: Pointer, out: Pointer,
    blocks: Scalar,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row = program_rows(ROWS)
    used = row < blocks
    byte = tl.load(codes + row * 32 + tl.arange(0, 32)[None, :], used, 0).to(tl.int32)
    scale = load_fp32(scales + row, used)
    first = tl.load(levels + (byte >> 4)).to(tl.float32) * scale
    second = tl.load(levels + (byte & 15)).to(tl.float32) * scale
    tl.store(out + row * 64 + tl.arange(0, 64)[None, :], tl.interleave(first, second), used)


@operator()
def expand_nf4(codes: Tensor, scales: Tensor, levels: Tensor) -> Tensor:
    """`[blocks, 32]` bytes, a scale for each block and 16 levels, to `[blocks, 64]`."""
    blocks, rows = len(codes), TILE // 64
    out = scales.new_empty(blocks, 64)
    _expand_nf4[(triton.cdiv(blocks, rows),)](codes, scales, levels, out, blocks, rows, num_warps=8)
    return out
