"""Draws a token from each row of `[N, vocabulary]` logits, by inverting its distribution."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Pointer, Scalar, Tile, operator

# A larger vocabulary is processed in several tiles.
MAX_COLUMNS = 8192


@triton.jit
def _load_tile(row: Pointer, tile: Scalar, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> Tile:
    column = tile * COLUMNS + tl.arange(0, COLUMNS)
    return tl.load(row + column, column < WIDTH, float("-inf")).to(tl.float32)


@triton.jit
def _first_true(flags: Tile, COUNT: tl.constexpr) -> Scalar:
    """The index of the first true flag, or `COUNT` if there is none."""
    return tl.min(tl.where(flags, tl.arange(0, COUNT), COUNT))


@triton.jit
def _invert_cdf(masses: Tile, point: Scalar, COUNT: tl.constexpr) -> Scalar:
    """The index at which the running sum of `masses` passes `point`. Whatever the rounding, the
    index has a positive mass if any has."""
    is_possible = masses > 0
    passing = _first_true(is_possible & (tl.cumsum(masses, 0) > point), COUNT)
    last_possible = tl.max(tl.where(is_possible, tl.arange(0, COUNT), 0))
    return tl.minimum(passing, last_possible)


@triton.jit
def _draw_tokens(
    logits: Pointer, uniforms: Pointer, out: Pointer,
    inverse_temperature: Scalar,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    """A program reads one row once to choose a tile, and that tile again to choose a token."""
    row = tl.program_id(0).to(tl.int64)
    row_start = logits + row * WIDTH

    # Each tile's largest logit, and the sum of its exponentials relative to that logit.
    tiles = tl.arange(0, TILES)
    maxima = tl.full([TILES], float("-inf"), tl.float32)
    sums = tl.zeros([TILES], tl.float32)
    for index in range((WIDTH + COLUMNS - 1) // COLUMNS):
        tile_logits = _load_tile(row_start, index, WIDTH, COLUMNS)
        # The floor keeps a tile that is all minus infinity from giving NaN.
        tile_max = tl.maximum(tl.max(tile_logits), -1e38)
        tile_sum = tl.sum(tl.exp((tile_logits - tile_max) * inverse_temperature))
        maxima = tl.where(tiles == index, tile_max, maxima)
        sums = tl.where(tiles == index, tile_sum, sums)

    # A NaN among the logits makes `total` NaN, and with it the log-probability.
    row_max = tl.max(maxima)
    masses = sums * tl.exp((maxima - row_max) * inverse_temperature)  # [TILES]
    total = tl.sum(masses)

    if uniforms is None:
        tile = _first_true(maxima == row_max, TILES)
        column = _first_true(_load_tile(row_start, tile, WIDTH, COLUMNS) == row_max, COLUMNS)
    else:
        point = tl.load(uniforms + row) * total
        tile = _invert_cdf(masses, point, TILES)
        point -= tl.sum(tl.where(tiles < tile, masses, 0.0))
        scaled = (_load_tile(row_start, tile, WIDTH, COLUMNS) - row_max) * inverse_temperature
        column = _invert_cdf(tl.exp(scaled), point, COLUMNS)

    # Only a row without a finite logit can choose a place past its end.
    token = tl.minimum(tile * COLUMNS + column, WIDTH - 1)
    logit = tl.load(row_start + token).to(tl.float32)
    tl.store(out + 2 * row, token.to(tl.float32))
    tl.store(out + 2 * row + 1, (logit - row_max) * inverse_temperature - tl.log(total))


@operator()
def draw_tokens(logits: Tensor, uniforms: Tensor | None, temperature: float) -> Tensor:
    """Returns each row's token and its log-probability at `temperature`, as fp32 `[N, 2]`.

    The token is the one at which the cumulative probability passes the row's number in `uniforms`,
    `[N]`. Without `uniforms`, it is the first of the likeliest tokens.
    """
    count, width = logits.shape
    out = logits.new_empty(count, 2, dtype=torch.float32)

    columns = min(MAX_COLUMNS, triton.next_power_of_2(width))
    tiles = triton.next_power_of_2(triton.cdiv(width, columns))
    _draw_tokens[(count,)](
        logits.contiguous(), uniforms, out, 1 / temperature, width, columns, tiles, num_warps=16
    )
    return out
