"""NF4 weights (QLoRA's 4-bit format): dequantising a matrix, and multiplying a few rows by one.

A matrix is a flat list of blocks of 64 weights. `codes`, `[blocks, 32]`, has a byte for every two
weights, `scales` has a number for each block, and `levels` has the values of the 16 codes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import TILE, Pointer, Scalar, Tile, load_fp32, operator, program_rows

BLOCK = 64
# One program of the product computes this many outputs for this many tokens.
OUTPUT_TILE = 64
TOKEN_TILE = 64
# The blocks of each row that a program dequantises at once.
STEP_BLOCKS = 2
# The inputs of a matrix with few outputs are split among programs, until there are about three
# programs for each of an H100's multiprocessors.
TARGET_PROGRAMS = 384
MAX_SPLITS = 8
# The elements that one program of `_add_splits` adds up.
SUM_TILE = 1024


@triton.jit
def _dequantize(byte: Tile, scale: Tile, levels: Pointer) -> Tile:
    """Turns `[.., 32]` bytes and `[.., 1]` scales into `[.., 64]` weights in fp32."""
    # A byte holds the level indices of two weights, the first weight's in its high half.
    indices = byte.to(tl.int32)
    first = tl.load(levels + (indices >> 4)).to(tl.float32) * scale
    second = tl.load(levels + (indices & 15)).to(tl.float32) * scale
    return tl.interleave(first, second)


@triton.jit(do_not_specialize=["blocks"])
def _expand_nf4(
    codes: Pointer, scales: Pointer, levels: Pointer, out: Pointer,
    blocks: Scalar,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """A row is one block."""
    row = program_rows(ROWS)
    row_mask = row < blocks
    byte = tl.load(codes + row * 32 + tl.arange(0, 32)[None, :], row_mask, 0)
    weights = _dequantize(byte, load_fp32(scales + row, row_mask), levels)
    tl.store(out + row * 64 + tl.arange(0, 64)[None, :], weights, row_mask)


@triton.jit
def _load_blocks(
    codes: Pointer, scales: Pointer, output: Tile, first_block: Scalar, end_block: Scalar,
    OUTPUTS: tl.constexpr, ROW_BLOCKS: tl.constexpr, STEP_BLOCKS: tl.constexpr,
) -> tuple[Tile, Tile]:  # fmt: skip
    """The bytes, `[outputs, STEP_BLOCKS, 32]`, and the scales of the next blocks in the rows
    `output`. The blocks from `end_block` on get a scale of 0."""
    in_row = first_block + tl.arange(0, STEP_BLOCKS)[None, :, None]
    block = output[:, None, None] * ROW_BLOCKS + in_row
    has_block = (output[:, None, None] < OUTPUTS) & (in_row < end_block)
    byte = tl.load(codes + block * 32 + tl.arange(0, 32)[None, None, :], has_block, 0)
    return byte, tl.load(scales + block, has_block, 0.0)


@triton.jit(do_not_specialize=["tokens"])
def _nf4_linear(
    x: Pointer, codes: Pointer, scales: Pointer, levels: Pointer, onto: Pointer, out: Pointer,
    tokens: Scalar,
    OUTPUTS: tl.constexpr, ROW_BLOCKS: tl.constexpr, SPLITS: tl.constexpr, STEPS: tl.constexpr,
    STEP_BLOCKS: tl.constexpr, OUTPUT_TILE: tl.constexpr, TOKEN_TILE: tl.constexpr,
) -> None:  # fmt: skip
    """A program sums over one split of the inputs. `out` is `[T, SPLITS, OUTPUTS]`."""
    token = program_rows(TOKEN_TILE)  # [TOKEN_TILE, 1]
    output = tl.program_id(1) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
    split = tl.program_id(2)
    split_start = split * (STEPS * STEP_BLOCKS)
    split_end = tl.minimum(split_start + STEPS * STEP_BLOCKS, ROW_BLOCKS)

    # The weights are the left factor, which tensor cores can take from registers.
    sums = tl.zeros([OUTPUT_TILE, TOKEN_TILE], tl.float32)
    next_byte, next_scale = _load_blocks(
        codes, scales, output, split_start, split_end, OUTPUTS, ROW_BLOCKS, STEP_BLOCKS
    )
    for step in range(STEPS):
        # Triton prefetches only the loads that feed `tl.dot` directly, so each step starts the
        # loads of the next step's weights itself.
        first_block = split_start + step * STEP_BLOCKS
        byte = next_byte
        scale = next_scale
        next_byte, next_scale = _load_blocks(
            codes, scales, output, first_block + STEP_BLOCKS, split_end,
            OUTPUTS, ROW_BLOCKS, STEP_BLOCKS,
        )  # fmt: skip

        weights = _dequantize(byte, scale.to(tl.float32), levels)
        weights = tl.reshape(weights.to(x.dtype.element_ty), [OUTPUT_TILE, STEP_BLOCKS * 64])

        column = first_block * 64 + tl.arange(0, STEP_BLOCKS * 64)[None, :]
        has_input = (token < tokens) & (column < ROW_BLOCKS * 64)
        inputs = tl.load(x + token * (ROW_BLOCKS * 64) + column, has_input, 0.0)
        sums = tl.dot(weights, tl.trans(inputs), sums, input_precision="ieee")

    result = tl.trans(sums)  # [TOKEN_TILE, OUTPUT_TILE]
    mask = (token < tokens) & (output[None, :] < OUTPUTS)
    if onto is not None:
        result += load_fp32(onto + token * OUTPUTS + output[None, :], mask)
    tl.store(out + (token * SPLITS + split) * OUTPUTS + output[None, :], result, mask)


@triton.jit(do_not_specialize=["tokens"])
def _add_splits(
    partials: Pointer, onto: Pointer, out: Pointer,
    tokens: Scalar,
    OUTPUTS: tl.constexpr, SPLITS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Adds the splits in a fixed order. Atomic additions would round differently in each run."""
    token = program_rows(ROWS)
    output = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (token < tokens) & (output < OUTPUTS)

    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(partials + (token * SPLITS + split) * OUTPUTS + output, mask, 0.0)
    if onto is not None:
        total += load_fp32(onto + token * OUTPUTS + output, mask)
    tl.store(out + token * OUTPUTS + output, total, mask)


@operator()
def expand_nf4(codes: Tensor, scales: Tensor, levels: Tensor) -> Tensor:
    """The weights, `[blocks, 64]`, in the dtype of `scales`."""
    blocks = len(codes)
    out = scales.new_empty(blocks, BLOCK)

    rows = TILE // BLOCK
    grid = (triton.cdiv(blocks, rows),)
    _expand_nf4[grid](codes, scales, levels, out, blocks, rows, num_warps=8)
    return out


@operator()
def nf4_linear(
    x: Tensor, codes: Tensor, scales: Tensor, levels: Tensor, onto: Tensor | None
) -> Tensor:
    """`x @ matrix.T`, plus `onto` if it is given. The weights are rounded as by `expand_nf4`, but
    are never written to memory."""
    tokens, inputs = x.shape
    if inputs % BLOCK != 0:
        raise ValueError("each row of the matrix must be whole blocks")
    row_blocks = inputs // BLOCK
    outputs = len(codes) // row_blocks
    if onto is not None:
        onto = onto.contiguous()

    # The splits do not depend on the number of tokens, so neither does a token's result.
    output_tiles = triton.cdiv(outputs, OUTPUT_TILE)
    row_steps = triton.cdiv(row_blocks, STEP_BLOCKS)
    steps = triton.cdiv(row_steps, min(MAX_SPLITS, triton.cdiv(TARGET_PROGRAMS, output_tiles)))
    splits = triton.cdiv(row_steps, steps)

    def multiply(addend: Tensor | None, target: Tensor) -> None:
        grid = (triton.cdiv(tokens, TOKEN_TILE), output_tiles, splits)
        _nf4_linear[grid](
            x.contiguous(), codes, scales, levels, addend, target, tokens,
            outputs, row_blocks, splits, steps, STEP_BLOCKS, OUTPUT_TILE, TOKEN_TILE,
            num_stages=3 if x.element_size() == 2 else 1,
        )  # fmt: skip

    out = x.new_empty(tokens, outputs)
    if splits == 1:
        multiply(onto, out)
        return out

    partials = x.new_empty(tokens, splits, outputs, dtype=torch.float32)
    multiply(None, partials)
    columns = min(SUM_TILE, triton.next_power_of_2(outputs))
    rows = SUM_TILE // columns
    grid = (triton.cdiv(tokens, rows), triton.cdiv(outputs, columns))
    _add_splits[grid](partials, onto, out, tokens, outputs, splits, rows, columns)
    return out
