"""The rotary position embedding (RoPE), after an optional RMSNorm of each head.

Inputs are `[T, heads, D]` views into the fused QKV projection, so tokens are `STRIDE` apart. A row
of a tile is one head of one token. `x1` and `x2` are the two halves of a head, which
are rotated against each other. `cos` and `sin` are fp32 `[T, D / 2]`.
"""

import triton
import triton.language as tl
from torch import Tensor

from .launch import Pointer, Scalar, Tile, load_fp32, operator, program_rows, tiling


@triton.jit
def _load_halves(pointers: Pointer, mask: Tile, HALF: tl.constexpr) -> tuple[Tile, Tile]:
    return load_fp32(pointers, mask), load_fp32(pointers + HALF, mask)


@triton.jit
def _rotate_rows(
    x: Pointer, weight: Pointer, cos: Pointer, sin: Pointer, out: Pointer,
    row: Tile, tokens: Scalar, eps: Scalar,
    STRIDE: tl.constexpr, HEADS: tl.constexpr, HALF: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, COLUMNS)[None, :]
    token = row // HEADS
    mask = (token < tokens) & (column < HALF)

    x1, x2 = _load_halves(x + token * STRIDE + row % HEADS * (2 * HALF) + column, mask, HALF)
    if weight is not None:
        inverse_rms = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1)[:, None] / (2 * HALF) + eps)
        weight1, weight2 = _load_halves(weight + column, column < HALF, HALF)
        x1 = x1 * inverse_rms * weight1
        x2 = x2 * inverse_rms * weight2

    cosine = load_fp32(cos + token * HALF + column, mask)
    sine = load_fp32(sin + token * HALF + column, mask)
    target = out + row * (2 * HALF) + column
    tl.store(target, x1 * cosine - x2 * sine, mask)
    tl.store(target + HALF, x2 * cosine + x1 * sine, mask)


@triton.jit(do_not_specialize=["tokens"])
def _rope(
    x: Pointer, weight: Pointer, cos: Pointer, sin: Pointer, out: Pointer,
    tokens: Scalar, eps: Scalar,
    STRIDE: tl.constexpr, HEADS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = program_rows(ROWS)
    _rotate_rows(x, weight, cos, sin, out, row, tokens, eps, STRIDE, HEADS, HALF, COLUMNS)


@triton.jit(do_not_specialize=["tokens"])
def _rope_queries_and_keys(
    queries: Pointer, query_weight: Pointer, rotated_queries: Pointer,
    keys: Pointer, key_weight: Pointer, rotated_keys: Pointer, cos: Pointer, sin: Pointer,
    tokens: Scalar, query_eps: Scalar, key_eps: Scalar,
    QUERY_STRIDE: tl.constexpr, KEY_STRIDE: tl.constexpr, HEADS: tl.constexpr, GROUPS: tl.constexpr,
    HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The grid's second axis chooses between the queries and the keys."""
    row = program_rows(ROWS)
    if tl.program_id(1) == 0:
        _rotate_rows(
            queries, query_weight, cos, sin, rotated_queries, row, tokens, query_eps,
            QUERY_STRIDE, HEADS, HALF, COLUMNS,
        )  # fmt: skip
    else:
        _rotate_rows(
            keys, key_weight, cos, sin, rotated_keys, row, tokens, key_eps,
            KEY_STRIDE, GROUPS, HALF, COLUMNS,
        )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def _rope_backward(
    x: Pointer, weight: Pointer, cos: Pointer, sin: Pointer, grad_out: Pointer,
    tokens: Scalar, eps: Scalar,
    STRIDE: tl.constexpr, HEADS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = program_rows(ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    token = row // HEADS
    mask = (token < tokens) & (column < HALF)

    # The gradient of a rotation is the opposite rotation.
    grad_out1, grad_out2 = _load_halves(grad_out + row * (2 * HALF) + column, mask, HALF)
    cosine = load_fp32(cos + token * HALF + column, mask)
    sine = load_fp32(sin + token * HALF + column, mask)
    grad1 = grad_out1 * cosine + grad_out2 * sine
    grad2 = grad_out2 * cosine - grad_out1 * sine

    head = x + token * STRIDE + row % HEADS * (2 * HALF) + column
    if weight is not None:
        # With g = grad * weight, the norm's gradient is (g - x * mean(g * x) / rms^2) / rms.
        x1, x2 = _load_halves(head, mask, HALF)
        weight1, weight2 = _load_halves(weight + column, column < HALF, HALF)
        grad1 = grad1 * weight1
        grad2 = grad2 * weight2
        inverse_rms = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1)[:, None] / (2 * HALF) + eps)
        x_coefficient = (
            inverse_rms * inverse_rms * tl.sum(grad1 * x1 + grad2 * x2, 1)[:, None] / (2 * HALF)
        )
        grad1 = (grad1 - x1 * x_coefficient) * inverse_rms
        grad2 = (grad2 - x2 * x_coefficient) * inverse_rms

    tl.store(head, grad1, mask)
    tl.store(head + HALF, grad2, mask)


def _tiling_of(x: Tensor) -> dict[str, int]:
    """The launch options for the heads `x`."""
    if not x[0].is_contiguous():
        raise ValueError("each token's heads must be contiguous in memory")

    # A program holds both halves of its heads: the rows are counted for whole heads, but the
    # columns span one half.
    head_size = x.shape[2]
    half = head_size // 2
    return tiling(head_size) | {"HALF": half, "COLUMNS": triton.next_power_of_2(half)}


def _launch(
    kernel: triton.JITFunction, x: Tensor, other_tensors: list[Tensor | None], eps: float
) -> None:
    """Launches `_rope` or `_rope_backward`. `other_tensors` are its tensors after `x`."""
    tokens, heads, _ = x.shape
    tile = _tiling_of(x)
    grid = (triton.cdiv(tokens * heads, tile["ROWS"]),)
    kernel[grid](x, *other_tensors, tokens, eps, x.stride(0), heads, **tile)


@operator()
def rope(x: Tensor, weight: Tensor | None, eps: float, cos: Tensor, sin: Tensor) -> Tensor:
    """Returns the rotated heads. They are normalised first if the norm's `weight` is given."""
    out = x.new_empty(x.shape)
    _launch(_rope, x, [weight, cos, sin, out], eps)
    return out


@operator()
def rope_queries_and_keys(
    queries: Tensor, query_weight: Tensor | None, query_eps: float,
    keys: Tensor, key_weight: Tensor | None, key_eps: float, cos: Tensor, sin: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`rope` of the queries, `[T, H, D]`, and of the keys, `[T, G, D]`, in one launch."""
    tokens, heads, _ = queries.shape
    rotated_queries = queries.new_empty(queries.shape)
    rotated_keys = keys.new_empty(keys.shape)

    tile = _tiling_of(queries)
    if _tiling_of(keys) != tile:
        raise ValueError("queries and keys must have the same head size")
    grid = (triton.cdiv(tokens * heads, tile["ROWS"]), 2)
    _rope_queries_and_keys[grid](
        queries, query_weight, rotated_queries, keys, key_weight, rotated_keys, cos, sin,
        tokens, query_eps, key_eps, queries.stride(0), keys.stride(0), heads, keys.shape[1], **tile,
    )  # fmt: skip
    return rotated_queries, rotated_keys


@operator("x")
def rope_backward(
    x: Tensor, weight: Tensor | None, eps: float, cos: Tensor, sin: Tensor, grad_out: Tensor
) -> None:
    """Overwrites `x` with its gradient."""
    _launch(_rope_backward, x, [weight, cos, sin, grad_out.contiguous()], eps)
