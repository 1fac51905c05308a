"""RMSNorm of `[T, width]`, optionally fused with the residual addition that comes before it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Pointer, Scalar, Tile, load_fp32, operator, program_rows, tiling


@triton.jit
def normalize_rows(
    x: Pointer, residual: Pointer, weight: Pointer, summed: Pointer, out: Pointer,
    row: Tile, tokens: Scalar, eps: Scalar,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> Tile:  # fmt: skip
    """Stores the norm of each `row`, `[ROWS, 1]`, and returns one over its root mean square."""
    column = tl.arange(0, COLUMNS)[None, :]
    offsets = row * WIDTH + column
    mask = (row < tokens) & (column < WIDTH)

    values = load_fp32(x + offsets, mask)
    if residual is not None:
        # The sum is rounded first, so that recomputing the norm from `summed` gives the same bits.
        rounded = (values + load_fp32(residual + offsets, mask)).to(summed.dtype.element_ty)
        tl.store(summed + offsets, rounded, mask)
        values = rounded.to(tl.float32)

    inverse_rms = tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + eps)
    target = out + offsets
    tl.store(target, values * inverse_rms * load_fp32(weight + column, column < WIDTH), mask)
    return inverse_rms


@triton.jit(do_not_specialize=["tokens"])
def _rms_norm(
    x: Pointer, residual: Pointer, weight: Pointer, summed: Pointer, out: Pointer,
    tokens: Scalar, eps: Scalar,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = program_rows(ROWS)
    normalize_rows(x, residual, weight, summed, out, row, tokens, eps, WIDTH, COLUMNS)


@triton.jit(do_not_specialize=["tokens"])
def _rms_norm_backward(
    x: Pointer, weight: Pointer, grad_out: Pointer, grad_residual: Pointer, grad_x: Pointer,
    tokens: Scalar, eps: Scalar,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = program_rows(ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    offsets = row * WIDTH + column
    mask = (row < tokens) & (column < WIDTH)

    # With g = grad_out * weight, the gradient is (g - x * mean(g * x) / rms^2) / rms.
    values = load_fp32(x + offsets, mask)
    grad = load_fp32(grad_out + offsets, mask) * load_fp32(weight + column, column < WIDTH)
    inverse_rms = tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + eps)
    x_coefficient = inverse_rms * inverse_rms * tl.sum(grad * values, 1)[:, None] / WIDTH
    grad = (grad - values * x_coefficient) * inverse_rms

    if grad_residual is not None:
        grad += load_fp32(grad_residual + offsets, mask)
    tl.store(grad_x + offsets, grad, mask)


def _forward(
    x: Tensor, residual: Tensor | None, weight: Tensor, summed: Tensor | None, eps: float
) -> Tensor:
    """Returns the norm of `x`, or of `x + residual`, and writes that sum to `summed`."""
    tokens, width = x.shape
    out = torch.empty_like(x)

    tile = tiling(width)
    grid = (triton.cdiv(tokens, tile["ROWS"]),)
    _rms_norm[grid](x, residual, weight, summed, out, tokens, eps, width, **tile)
    return out


@operator()
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _forward(x.contiguous(), None, weight, None, eps)


@operator()
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Returns `x + residual`, and the RMSNorm of that sum."""
    summed = x.new_empty(x.shape)
    return summed, _forward(x.contiguous(), residual.contiguous(), weight, summed, eps)


@operator()
def rms_norm_backward(
    x: Tensor, weight: Tensor, eps: float, grad_out: Tensor, grad_residual: Tensor | None
) -> Tensor:
    """The gradient of `x`. `grad_residual`, the gradient that reaches `x` through the residual
    connection, is added to the result."""
    tokens, width = x.shape
    grad_x = x.new_empty(x.shape)
    if grad_residual is not None:
        grad_residual = grad_residual.contiguous()

    tile = tiling(width)
    grid = (triton.cdiv(tokens, tile["ROWS"]),)
    _rms_norm_backward[grid](
        x.contiguous(), weight, grad_out.contiguous(), grad_residual, grad_x, tokens, eps,
        width, **tile,
    )  # fmt: skip
    return grad_x
