"""What surrounds cuBLAS's FP8 product: quantising its input, and transposing its weights."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Pointer, Scalar, Tile, load_fp32, operator, program_rows, tiling

WIDEST = 4096
SQUARE = 128


@triton.jit
def _load_scaled(
    first: Pointer, column_scales: Pointer, used: Tile, column: Tile, WIDTH: tl.constexpr
) -> Tile:
    values = load_fp32(first + column, used & (column < WIDTH))
    if column_scales is not None:
        values *= load_fp32(column_scales + column, column < WIDTH)
    return values


@triton.jit
def _round_to_e4m3(values: Tile) -> Tile:
    """To nearest, ties to even. A GPU's cast does this itself, but the interpreter's does not."""
    power = (values.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    # Adding this pushes all but three bits of the fraction out of an fp32 number.
    shift = tl.maximum(power, 1 / 64) * (1.5 * 2**20)
    return (values + shift) - shift


@triton.jit(do_not_specialize=["tokens"])
def _quantize_fp8(
    x: Pointer, column_scales: Pointer, out: Pointer, scales: Pointer,
    tokens: Scalar,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = program_rows(ROWS)
    used, first = row < tokens, x + row * WIDTH
    largest = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        values = _load_scaled(first, column_scales, used, column, WIDTH)
        largest = tl.maximum(largest, tl.abs(values))
    scale = tl.maximum(tl.max(largest, 1)[:, None], 1e-30) / 448
    tl.store(scales + row, scale, used)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        values = _round_to_e4m3(_load_scaled(first, column_scales, used, column, WIDTH) / scale)
        tl.store(out + row * WIDTH + column, values.to(tl.float8e4nv), used & (column < WIDTH))


@triton.jit
def _transpose_fp8(
    x: Pointer, out: Pointer, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, SQUARE: tl.constexpr
) -> None:
    row, column = program_rows(SQUARE), tl.program_id(1) * SQUARE + tl.arange(0, SQUARE)[None, :]
    mask = (row < HEIGHT) & (column < WIDTH)
    tl.store(
        out + column.to(tl.int64) * HEIGHT + row, tl.load(x + row * WIDTH + column, mask), mask
    )


@functools.cache
def _check_has_fp8(device: torch.device) -> None:
    if device.type == "cuda" and (capability := torch.cuda.get_device_capability(device)) < (8, 9):
        own = "sm_{}{}".format(*capability)
        raise RuntimeError(
            f"FP8 products need sm_89 or later, as in an L4 or an H100, and this is {own}"
        )


@operator()
def quantize_fp8(x: Tensor, column_scales: Tensor | None) -> tuple[Tensor, Tensor]:
    """`x * column_scales` as E4M3 values, and an fp32 scale for each row."""
    _check_has_fp8(x.device)
    (tokens, width), tile = x.shape, tiling(x.shape[1], WIDEST)
    out = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(tokens, 1, dtype=torch.float32)
    grid = (triton.cdiv(tokens, tile["ROWS"]),)
    _quantize_fp8[grid](x.contiguous(), column_scales, out, scales, tokens, width, **tile)
    return out, scales


@operator()
def transpose_fp8(x: Tensor) -> Tensor:
    height, width = x.shape
    out = x.new_empty(width, height)
    grid = (triton.cdiv(height, SQUARE), triton.cdiv(width, SQUARE))
    source, target = x.contiguous().view(torch.uint8), out.view(torch.uint8)
    _transpose_fp8[grid](source, target, height, width, SQUARE, num_warps=8)
    return out
