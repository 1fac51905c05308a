"""Prepares the factors of cuBLAS's FP8 product: quantises activations, and transposes weights."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from .e4m3 import round_to_e4m3
from .launch import Pointer, Scalar, Tile, load_fp32, operator, program_rows, tiling

# A wider row is processed in several tiles.
MAX_COLUMNS = 4096
# The side of the square tile that one program transposes.
SQUARE = 128


@triton.jit
def _load_scaled(
    row_start: Pointer, column_scales: Pointer, row_mask: Tile, column: Tile, WIDTH: tl.constexpr
) -> Tile:
    values = load_fp32(row_start + column, row_mask & (column < WIDTH))
    if column_scales is not None:
        values *= load_fp32(column_scales + column, column < WIDTH)
    return values


@triton.jit(do_not_specialize=["tokens"])
def _quantize_fp8(
    x: Pointer, column_scales: Pointer, out: Pointer, scales: Pointer,
    tokens: Scalar,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = program_rows(ROWS)
    row_mask = row < tokens
    row_start = x + row * WIDTH

    # First pass: scale each row so that its largest magnitude becomes 448, E4M3's maximum.
    largest = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        values = _load_scaled(row_start, column_scales, row_mask, column, WIDTH)
        largest = tl.maximum(largest, tl.abs(values))
    scale = tl.maximum(tl.max(largest, 1)[:, None], 1e-30) / 448  # [ROWS, 1]
    tl.store(scales + row, scale, row_mask)

    # Second pass: round and store.
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        values = _load_scaled(row_start, column_scales, row_mask, column, WIDTH)
        rounded = round_to_e4m3(values / scale)
        tl.store(out + row * WIDTH + column, rounded.to(tl.float8e4nv), row_mask & (column < WIDTH))


@triton.jit
def _transpose_fp8(
    x: Pointer, out: Pointer, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, SQUARE: tl.constexpr
) -> None:
    row = program_rows(SQUARE)
    column = tl.program_id(1) * SQUARE + tl.arange(0, SQUARE)[None, :]
    mask = (row < HEIGHT) & (column < WIDTH)
    target = out + column.to(tl.int64) * HEIGHT + row
    tl.store(target, tl.load(x + row * WIDTH + column, mask), mask)


@functools.cache
def _check_has_fp8(device: torch.device) -> None:
    if device.type != "cuda":
        return
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < (8, 9):
        raise RuntimeError(
            "FP8 products need sm_89 or later, as in an L4 or an H100, "
            f"and this is sm_{major}{minor}"
        )


@operator()
def quantize_fp8(x: Tensor, column_scales: Tensor | None) -> tuple[Tensor, Tensor]:
    """Quantises `x * column_scales`. Returns E4M3 values, `[T, width]`, and fp32 row scales,
    `[T, 1]`."""
    _check_has_fp8(x.device)
    tokens, width = x.shape
    out = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(tokens, 1, dtype=torch.float32)

    tile = tiling(width, MAX_COLUMNS)
    grid = (triton.cdiv(tokens, tile["ROWS"]),)
    _quantize_fp8[grid](x.contiguous(), column_scales, out, scales, tokens, width, **tile)
    return out, scales


@operator()
def transpose_fp8(x: Tensor) -> Tensor:
    """A contiguous copy of `x.T`. The kernel moves the FP8 values as plain bytes."""
    height, width = x.shape
    out = x.new_empty(width, height)
    source = x.contiguous().view(torch.uint8)
    target = out.view(torch.uint8)

    grid = (triton.cdiv(height, SQUARE), triton.cdiv(width, SQUARE))
    _transpose_fp8[grid](source, target, height, width, SQUARE, num_warps=8)
    return out
