"""One AdamW step over flat fp32 buffers, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from .launch import TILE, Pointer, Scalar, operator


@triton.jit
def _adamw(
    values: Pointer, gradients: Pointer, means: Pointer, squares: Pointer,
    clip: Scalar, mean_rate: Scalar, square_rate: Scalar, square_correction: Scalar, eps: Scalar,
    decay: Scalar, step_size: Scalar,
    COUNT: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    offsets = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    mask = offsets < COUNT
    gradient = tl.load(gradients + offsets, mask, 0.0) * clip
    mean = tl.load(means + offsets, mask, 0.0)
    square = tl.load(squares + offsets, mask, 0.0)

    mean += (gradient - mean) * mean_rate
    square += (gradient * gradient - square) * square_rate
    step = mean / (tl.sqrt_rn(square / square_correction) + eps) * step_size

    tl.store(values + offsets, tl.load(values + offsets, mask, 0.0) * decay - step, mask)
    tl.store(means + offsets, mean, mask)
    tl.store(squares + offsets, square, mask)


@operator("values", "means", "squares")
def adamw(
    values: Tensor,
    gradients: Tensor,
    means: Tensor,
    squares: Tensor,
    clip: float,
    mean_rate: float,
    square_rate: float,
    square_correction: float,
    eps: float,
    decay: float,
    step_size: float,
) -> None:
    """Updates `values` and the two moments, `means` and `squares`, in place.

    `AdamWStep` in `ops/src/ops.rs` defines the scalars.
    """
    grid = (triton.cdiv(len(values), TILE),)
    _adamw[grid](
        values, gradients, means, squares,
        clip, mean_rate, square_rate, square_correction, eps, decay, step_size,
        len(values), TILE, num_warps=8,
    )  # fmt: skip
