"""LoRA's term `x @ down.T @ up.T` for the few rows of a decoding step.

`down` is `[rank, inputs]` and `up` is `[outputs, rank]`. The first product, the *shrink*, has so
small a result that it fills a GPU only if its inputs are split among programs. Each split stores
its own fp32 sum in `partials`, `[T, splits, rank]`. The second product, the *expand*, first adds
the splits in a fixed order, so no result depends on timing or on the other rows.

Where `x` comes from RMSNorm or SwiGLU, the shrink runs in that operation's launch.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import MIN_DOT_SIZE, Pointer, Scalar, Tile, load_fp32, operator, program_rows, tiling
from .norm import normalize_rows

# The tokens and the ranks that one program multiplies at once.
TOKEN_TILE = tl.constexpr(16)
RANK_TILE = tl.constexpr(32)
# The bytes of one row of `x` in a split.
SPLIT_BYTES = 1024
# A split is divided into a chunk for each warp, and `tl.dot` multiplies the chunks as a batch. In a
# single product of so small a result, every warp would hold the whole tile of `x`.
CHUNKS = tl.constexpr(8)
# Every program of the expand adds the splits again, so a wide matrix gets wider tiles and not more
# of them.
WIDE_MATRIX = 16_384
WIDE_OUTPUT_TILE = 512
OUTPUT_TILE = 128


class ShrinkTile(NamedTuple):
    """The part of the shrink that one program computes."""

    # `[1, TOKEN_TILE, 1]`
    token: Tile
    # `[CHUNKS, 1, SPLIT_WIDTH / CHUNKS]`
    column: Tile
    # `[CHUNKS, TOKEN_TILE, SPLIT_WIDTH / CHUNKS]`: where the tile lies within `x`.
    mask: Tile
    split: Scalar
    first_rank: Scalar


@triton.jit
def _shrink_tile(
    program: Scalar, tokens: Scalar,
    INPUTS: tl.constexpr, RANK: tl.constexpr, SPLIT_WIDTH: tl.constexpr,
) -> ShrinkTile:  # fmt: skip
    rank_tiles = (RANK + RANK_TILE - 1) // RANK_TILE
    splits = (INPUTS + SPLIT_WIDTH - 1) // SPLIT_WIDTH
    split = program // rank_tiles % splits
    token = program // (rank_tiles * splits) * TOKEN_TILE + tl.arange(0, TOKEN_TILE)[None, :, None]
    chunk_start = split * SPLIT_WIDTH + tl.arange(0, CHUNKS) * (SPLIT_WIDTH // CHUNKS)
    column = chunk_start[:, None, None] + tl.arange(0, SPLIT_WIDTH // CHUNKS)[None, None, :]
    mask = (token < tokens) & (column < INPUTS)
    return ShrinkTile(token, column, mask, split, program % rank_tiles * RANK_TILE)


@triton.jit
def _store_partial(
    x: Tile, tile: ShrinkTile, down: Pointer, partials: Pointer, tokens: Scalar,
    INPUTS: tl.constexpr, RANK: tl.constexpr, SPLIT_WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Multiplies the values `x` of `tile` by the same columns of `down`."""
    rank = tile.first_rank + tl.arange(0, RANK_TILE)
    in_down = (rank[None, :, None] < RANK) & (tile.column < INPUTS)
    matrix = tl.load(down + rank[None, :, None] * INPUTS + tile.column, in_down, 0.0)
    by_chunk = tl.dot(x.to(matrix.dtype), tl.permute(matrix, (0, 2, 1)), input_precision="ieee")
    partial = tl.sum(by_chunk, 0)[None, :, :]  # [1, TOKEN_TILE, RANK_TILE]

    splits = (INPUTS + SPLIT_WIDTH - 1) // SPLIT_WIDTH
    target = partials + (tile.token * splits + tile.split) * RANK + rank[None, None, :]
    tl.store(target, partial, (tile.token < tokens) & (rank[None, None, :] < RANK))


@triton.jit(do_not_specialize=["tokens"])
def _shrink(
    x: Pointer, down: Pointer, partials: Pointer, tokens: Scalar,
    INPUTS: tl.constexpr, RANK: tl.constexpr, SPLIT_WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    tile = _shrink_tile(tl.program_id(0).to(tl.int64), tokens, INPUTS, RANK, SPLIT_WIDTH)
    values = tl.load(x + tile.token * INPUTS + tile.column, tile.mask, 0.0)
    _store_partial(values, tile, down, partials, tokens, INPUTS, RANK, SPLIT_WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def _swiglu_and_shrink(
    gate_up: Pointer, out: Pointer, down: Pointer, partials: Pointer, tokens: Scalar,
    INPUTS: tl.constexpr, RANK: tl.constexpr, SPLIT_WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    tile = _shrink_tile(tl.program_id(0).to(tl.int64), tokens, INPUTS, RANK, SPLIT_WIDTH)
    gate_pointers = gate_up + tile.token * (2 * INPUTS) + tile.column
    gate = load_fp32(gate_pointers, tile.mask)
    gated = gate * tl.sigmoid(gate) * load_fp32(gate_pointers + INPUTS, tile.mask)

    # The programs of further ranks compute the same values, and need not store them.
    if tile.first_rank == 0:
        tl.store(out + tile.token * INPUTS + tile.column, gated, tile.mask)
    _store_partial(gated, tile, down, partials, tokens, INPUTS, RANK, SPLIT_WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def _add_rms_norm_and_shrink(
    x: Pointer, residual: Pointer, weight: Pointer, summed: Pointer, out: Pointer,
    row_scales: Pointer, down: Pointer, partials: Pointer,
    tokens: Scalar, eps: Scalar,
    INPUTS: tl.constexpr, RANK: tl.constexpr, SPLIT_WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs normalise whole rows, and the others shrink. The shrink does not wait for
    the norm: it leaves out the division by a row's root mean square, which the expand makes up for
    with `row_scales`."""
    program = tl.program_id(0).to(tl.int64)
    norm_programs = (tokens + ROWS - 1) // ROWS
    if program < norm_programs:
        row = program * ROWS + tl.arange(0, ROWS)[:, None]
        inverse_rms = normalize_rows(
            x, residual, weight, summed, out, row, tokens, eps, INPUTS, COLUMNS
        )
        tl.store(row_scales + row, inverse_rms, row < tokens)
    else:
        tile = _shrink_tile(program - norm_programs, tokens, INPUTS, RANK, SPLIT_WIDTH)
        offsets = tile.token * INPUTS + tile.column
        values = load_fp32(x + offsets, tile.mask) + load_fp32(residual + offsets, tile.mask)
        values *= load_fp32(weight + tile.column, tile.column < INPUTS)
        _store_partial(values, tile, down, partials, tokens, INPUTS, RANK, SPLIT_WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def _expand(
    partials: Pointer, row_scales: Pointer, up: Pointer, out: Pointer, tokens: Scalar,
    SPLITS: tl.constexpr, RANK: tl.constexpr, OUTPUTS: tl.constexpr, OUTPUT_TILE: tl.constexpr,
) -> None:  # fmt: skip
    token = program_rows(TOKEN_TILE)
    output = tl.program_id(1) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)

    # Both loops are unrolled, so that no load waits for an earlier one.
    term = tl.zeros([TOKEN_TILE, OUTPUT_TILE], tl.float32)
    for first_rank in tl.static_range(0, RANK, RANK_TILE):
        rank = first_rank + tl.arange(0, RANK_TILE)[None, :]
        in_partials = (token < tokens) & (rank < RANK)
        low = tl.zeros([TOKEN_TILE, RANK_TILE], tl.float32)
        for split in tl.static_range(SPLITS):
            low += tl.load(partials + (token * SPLITS + split) * RANK + rank, in_partials, 0.0)
        if row_scales is not None:
            low *= tl.load(row_scales + token, token < tokens, 0.0)

        in_up = (output[:, None] < OUTPUTS) & (rank < RANK)
        matrix = tl.load(up + output[:, None] * RANK + rank, in_up, 0.0)
        term = tl.dot(low.to(matrix.dtype), tl.trans(matrix), term, input_precision="ieee")

    mask = (token < tokens) & (output[None, :] < OUTPUTS)
    tl.store(out + token * OUTPUTS + output[None, :], term, mask)


class Shrink:
    """The launch of one shrink: its number of programs, its constants and its result."""

    def __init__(self, tokens: int, down: Tensor) -> None:
        rank, inputs = down.shape
        split_width = min(SPLIT_BYTES // down.element_size(), triton.next_power_of_2(inputs))
        split_width = max(split_width, CHUNKS.value * MIN_DOT_SIZE)
        splits = triton.cdiv(inputs, split_width)

        token_tiles = triton.cdiv(tokens, TOKEN_TILE.value)
        self.programs = token_tiles * splits * triton.cdiv(rank, RANK_TILE.value)
        self.options = {
            "INPUTS": inputs,
            "RANK": rank,
            "SPLIT_WIDTH": split_width,
            "num_warps": CHUNKS.value,
        }
        self.partials = down.new_empty(tokens, splits, rank, dtype=torch.float32)

    def expand(self, up: Tensor, row_scales: Tensor | None = None) -> Tensor:
        """LoRA's term, `[T, outputs]`, once the shrink has been launched."""
        tokens, splits, rank = self.partials.shape
        outputs = len(up)
        term = up.new_empty(tokens, outputs)

        output_tile = WIDE_OUTPUT_TILE if outputs >= WIDE_MATRIX else OUTPUT_TILE
        grid = (triton.cdiv(tokens, TOKEN_TILE.value), triton.cdiv(outputs, output_tile))
        _expand[grid](
            self.partials, row_scales, up.contiguous(), term, tokens,
            splits, rank, outputs, output_tile,
        )  # fmt: skip
        return term


@operator()
def lora_term(x: Tensor, down: Tensor, up: Tensor) -> Tensor:
    tokens = len(x)
    shrink = Shrink(tokens, down)
    _shrink[(shrink.programs,)](
        x.contiguous(), down.contiguous(), shrink.partials, tokens, **shrink.options
    )
    return shrink.expand(up)


@operator()
def swiglu_with_lora(gate_up: Tensor, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """Returns SwiGLU's result, and LoRA's term for that result."""
    tokens = len(gate_up)
    out = gate_up.new_empty(tokens, down.shape[1])

    shrink = Shrink(tokens, down)
    _swiglu_and_shrink[(shrink.programs,)](
        gate_up.contiguous(), out, down.contiguous(), shrink.partials, tokens, **shrink.options
    )
    return out, shrink.expand(up)


@operator()
def add_rms_norm_with_lora(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, down: Tensor, up: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `x + residual`, the RMSNorm of that sum, and LoRA's term for the norm."""
    tokens, width = x.shape
    summed = x.new_empty(x.shape)
    out = x.new_empty(x.shape)
    row_scales = x.new_empty(tokens, dtype=torch.float32)

    shrink = Shrink(tokens, down)
    norm_tile = tiling(width)
    grid = (triton.cdiv(tokens, norm_tile["ROWS"]) + shrink.programs,)
    _add_rms_norm_and_shrink[grid](
        x.contiguous(), residual.contiguous(), weight, summed, out, row_scales,
        down.contiguous(), shrink.partials, tokens, eps, **norm_tile | shrink.options,
    )  # fmt: skip
    return summed, out, shrink.expand(up, row_scales)
