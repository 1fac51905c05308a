"""Dequantises NF4 weights (QLoRA's 4-bit format). A row of a tile is one block of 64 weights."""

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
    row_mask = row < blocks
    byte = tl.load(codes + row * 32 + tl.arange(0, 32)[None, :], row_mask, 0).to(tl.int32)
    scale = load_fp32(scales + row, row_mask)

    # A byte holds the level indices of two weights, the first weight's in its high half.
    first = tl.load(levels + (byte >> 4)).to(tl.float32) * scale
    second = tl.load(levels + (byte & 15)).to(tl.float32) * scale
    tl.store(out + row * 64 + tl.arange(0, 64)[None, :], tl.interleave(first, second), row_mask)


@operator()
def expand_nf4(codes: Tensor, scales: Tensor, levels: Tensor) -> Tensor:
    """Turns `[blocks, 32]` bytes, a scale for each block and the 16 levels into `[blocks, 64]`
    weights in the dtype of `scales`."""
    blocks = len(codes)
    out = scales.new_empty(blocks, 64)

    rows = TILE // 64
    grid = (triton.cdiv(blocks, rows),)
    _expand_nf4[grid](codes, scales, levels, out, blocks, rows, num_warps=8)
    return out
