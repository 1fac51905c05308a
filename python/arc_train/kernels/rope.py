"""The rotary embedding, after an optional RMSNorm of each head.

Inputs are `[T, heads, D]` views into the fused projection, so tokens are `STRIDE` apart. A row of a
tile is one head of one token. `cos` and `sin` are fp32 `[T, D / 2]`.
"""

import triton
import triton.language as tl
from torch import Tensor

from .launch import Pointer, Scalar, Tile, load_fp32, operator, program_rows, tiling


@triton.jit
def _load_halves(pointers: Pointer, mask: Tile, HALF: tl.constexpr) -> tuple[Tile, Tile]:
    return load_fp32(pointers, mask), load_fp32(pointers + HALF, mask)


@triton.jit(do_not_specialize=["tokens"])
def _rope(
    x: Pointer, weight: Pointer, cos: Pointer, sin: Pointer, out: Pointer,
    tokens: Scalar, eps: Scalar,
    STRIDE: tl.constexpr, HEADS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column = program_rows(ROWS), tl.arange(0, COLUMNS)[None, :]
    token = row // HEADS
    mask = (token < tokens) & (column < HALF)
    a, b = _load_halves(x + token * STRIDE + row % HEADS * (2 * HALF) + column, mask, HALF)
    if weight is not None:
        inverse_rms = tl.rsqrt(tl.sum(a * a + b * b, 1)[:, None] / (2 * HALF) + eps)
        weight_a, weight_b = _load_halves(weight + column, column < HALF, HALF)
        a, b = a * inverse_rms * weight_a, b * inverse_rms * weight_b
    c = load_fp32(cos + token * HALF + column, mask)
    s = load_fp32(sin + token * HALF + column, mask)
    to = out + row * (2 * HALF) + column
    tl.store(to, a * c - b * s, mask)
    tl.store(to + HALF, b * c + a * s, mask)


@triton.jit(do_not_specialize=["tokens"])
def _rope_backward(
    x: Pointer, weight: Pointer, cos: Pointer, sin: Pointer, grad_out: Pointer,
    tokens: Scalar, eps: Scalar,
    STRIDE: tl.constexpr, HEADS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column = program_rows(ROWS), tl.arange(0, COLUMNS)[None, :]
    token = row // HEADS
    mask = (token < tokens) & (column < HALF)
    u, v = _load_halves(grad_out + row * (2 * HALF) + column, mask, HALF)
    c = load_fp32(cos + token * HALF + column, mask)
    s = load_fp32(sin + token * HALF + column, mask)
    grad_a, grad_b = u * c + v * s, v * c - u * s
    at = x + token * STRIDE + row % HEADS * (2 * HALF) + column
    if weight is not None:
        a, b = _load_halves(at, mask, HALF)
        weight_a, weight_b = _load_halves(weight + column, column < HALF, HALF)
        grad_a, grad_b = grad_a * weight_a, grad_b * weight_b
        inverse_rms = tl.rsqrt(tl.sum(a * a + b * b, 1)[:, None] / (2 * HALF) + eps)
        along = inverse_rms * inverse_rms * tl.sum(grad_a * a + grad_b * b, 1)[:, None] / (2 * HALF)
        grad_a, grad_b = (grad_a - a * along) * inverse_rms, (grad_b - b * along) * inverse_rms
    tl.store(at, grad_a, mask)
    tl.store(at + HALF, grad_b, mask)


def _launch(kernel: triton.JITFunction, x: Tensor, others: list[Tensor | None], eps: float) -> None:
    tokens, heads, size = x.shape
    if not x[0].is_contiguous():
        raise ValueError("the heads of a token must lie side by side")
    # A program holds both halves of its heads.
    tile = tiling(size) | {"COLUMNS": triton.next_power_of_2(size // 2)}
    grid = (triton.cdiv(tokens * heads, tile["ROWS"]),)
    kernel[grid](x, *others, tokens, eps, x.stride(0), heads, size // 2, **tile)


@operator()
def rope(x: Tensor, weight: Tensor | None, eps: float, cos: Tensor, sin: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    _launch(_rope, x, [weight, cos, sin, out], eps)
    return out


@operator("x")
def rope_backward(
    x: Tensor, weight: Tensor | None, eps: float, cos: Tensor, sin: Tensor, grad_out: Tensor
) -> None:
    """Overwrites `x` with its gradient."""
    _launch(_rope_backward, x, [weight, cos, sin, grad_out.contiguous()], eps)
