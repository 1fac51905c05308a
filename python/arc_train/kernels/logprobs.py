"""Log-probabilities and entropies from `[N, vocabulary]` logits, with their gradient in place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Pointer, Scalar, Tile, load_fp32, operator, program_rows, tiling

WIDEST = 8192


@triton.jit
def _capped(logits: Tile, SOFT_CAP: tl.constexpr) -> Tile:
    if SOFT_CAP is not None:
        # tanh, which Triton's interpreter lacks.
        logits = SOFT_CAP * (2 * tl.sigmoid(logits * (2 / SOFT_CAP)) - 1)
    return logits


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["targets", "weights"])
def _logprobs(
    logits: Pointer, targets: Pointer, weights: Pointer, logprobs: Pointer, entropies: Pointer,
    count: Scalar,
    SOFT_CAP: tl.constexpr, GRADIENT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = program_rows(ROWS)
    used, first = row < count, logits + row * WIDTH
    # With `shifted = logit - peak`: the sums of `exp(shifted)` and of `exp(shifted) * shifted`.
    peak = _capped(load_fp32(first, used), SOFT_CAP)
    total, moment = tl.zeros([ROWS, 1], tl.float32), tl.zeros([ROWS, 1], tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        values = _capped(load_fp32(first + column, used & (column < WIDTH)), SOFT_CAP)
        values = tl.where(column < WIDTH, values, -1e30)
        new_peak = tl.maximum(peak, tl.max(values, 1)[:, None])
        shifted, fade = values - new_peak, tl.exp(peak - new_peak)
        shares = tl.exp(shifted)
        moment = fade * (moment + total * (peak - new_peak)) + tl.sum(shares * shifted, 1)[:, None]
        total = fade * total + tl.sum(shares, 1)[:, None]
        peak = new_peak
    target, log_total = tl.load(targets + row, used, 0), tl.log(total)
    entropy = log_total - moment / total
    chosen = _capped(load_fp32(first + target, used), SOFT_CAP)
    tl.store(logprobs + row, chosen - peak - log_total, used)
    tl.store(entropies + row, entropy, used)

    if GRADIENT:
        tl.debug_barrier()  # every warp has read the target's logit before any overwrites it
        for start in range(0, WIDTH, COLUMNS):
            column = start + tl.arange(0, COLUMNS)[None, :]
            mask = used & (column < WIDTH)
            values = _capped(load_fp32(first + column, mask), SOFT_CAP)
            logprob = tl.where(mask, values - peak - log_total, 0.0)
            probability = tl.exp(logprob)
            grad = tl.where(column == target, 1.0, 0.0) - probability
            if weights is not None:
                grad *= load_fp32(weights + 2 * row, used)
                grad -= load_fp32(weights + 2 * row + 1, used) * probability * (logprob + entropy)
            if SOFT_CAP is not None:
                grad *= 1 - (values / SOFT_CAP) * (values / SOFT_CAP)
            tl.store(first + column, grad, mask)


@operator("logits")
def logprobs(
    logits: Tensor, targets: Tensor, soft_cap: float | None, gradient: bool, weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The targets' log-probabilities, and the rows' entropies. With `gradient`, the logits become
    the gradient of the former, or of the sum of both under `weights`, which is `[N, 2]`."""
    (count, width), tile = logits.shape, tiling(logits.shape[1], WIDEST)
    if not logits.is_contiguous():
        raise ValueError("the logits must be contiguous")
    chosen, entropies = (logits.new_empty(count, dtype=torch.float32) for _ in range(2))
    weights = None if weights is None else weights.contiguous()
    _logprobs[(triton.cdiv(count, tile["ROWS"]),)](
        logits, targets.contiguous(), weights, chosen, entropies, count,
        soft_cap, gradient, width, **tile,
    )  # fmt: skip
    return chosen, entropies
