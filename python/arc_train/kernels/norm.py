"""RMSNorm of `[T, width]`, with the residual connection that comes before it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Pointer, Scalar, load_fp32, operator, program_rows, tiling


@triton.jit(do_not_specialize=["tokens"])
def _rms_norm(
    x: Pointer, residual: Pointer, weight: Pointer, summed: Pointer, out: Pointer,
    tokens: Scalar, eps: Scalar,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column = program_rows(ROWS), tl.arange(0, COLUMNS)[None, :]
    at, mask = row * WIDTH + column, (row < tokens) & (column < WIDTH)
    values = load_fp32(x + at, mask)
    if residual is not None:
        # The rounded sum is normalised, so that recomputing from it gives the same bits.
        rounded = (values + load_fp32(residual + at, mask)).to(summed.dtype.element_ty)
        tl.store(summed + at, rounded, mask)
        values = rounded.to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + eps)
    tl.store(out + at, values * inverse_rms * load_fp32(weight + column, column < WIDTH), mask)


@triton.jit(do_not_specialize=["tokens"])
def _rms_norm_backward(
    x: Pointer, weight: Pointer, grad_out: Pointer, grad_residual: Pointer, grad_x: Pointer,
    tokens: Scalar, eps: Scalar,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column = program_rows(ROWS), tl.arange(0, COLUMNS)[None, :]
    at, mask = row * WIDTH + column, (row < tokens) & (column < WIDTH)
    values = load_fp32(x + at, mask)
    grad = load_fp32(grad_out + at, mask) * load_fp32(weight + column, column < WIDTH)
    inverse_rms = tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + eps)
    along = inverse_rms * inverse_rms * tl.sum(grad * values, 1)[:, None] / WIDTH
    grad = (grad - values * along) * inverse_rms
    if grad_residual is not None:
        grad += load_fp32(grad_residual + at, mask)
    tl.store(grad_x + at, grad, mask)


def _forward(
    x: Tensor, residual: Tensor | None, weight: Tensor, summed: Tensor | None, eps: float
) -> Tensor:
    (tokens, width), out = x.shape, torch.empty_like(x)
    tile = tiling(width)
    grid = (triton.cdiv(tokens, tile["ROWS"]),)
    _rms_norm[grid](x, residual, weight, summed, out, tokens, eps, width, **tile)
    return out


@operator()
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _forward(x.contiguous(), None, weight, None, eps)


@operator()
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The sum, and its norm."""
    summed = x.new_empty(x.shape)
    return summed, _forward(x.contiguous(), residual.contiguous(), weight, summed, eps)


@operator()
def rms_norm_backward(
    x: Tensor, weight: Tensor, eps: float, grad_out: Tensor, grad_residual: Tensor | None
) -> Tensor:
    """The gradient of `x`, plus that which reaches it around the norm."""
    (tokens, width), grad_x = x.shape, x.new_empty(x.shape)
    if grad_residual is not None:
        grad_residual = grad_residual.contiguous()
    tile = tiling(width)
    _rms_norm_backward[(triton.cdiv(tokens, tile["ROWS"]),)](
        x.contiguous(), weight, grad_out.contiguous(), grad_residual, grad_x, tokens, eps,
        width, **tile,
    )  # fmt: skip
    return grad_x
