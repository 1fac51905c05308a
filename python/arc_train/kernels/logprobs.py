"""Log-probabilities and entropies from `[N, vocabulary]` logits, with their gradient in place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Pointer, Scalar, Tile, load_fp32, operator, program_rows, tiling

# A larger vocabulary is processed in several tiles.
MAX_COLUMNS = 8192


@triton.jit
def _capped(logits: Tile, SOFT_CAP: tl.constexpr) -> Tile:
    if SOFT_CAP is not None:
        # This is `SOFT_CAP * tanh(logits / SOFT_CAP)`. Triton's interpreter has no tanh.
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
    row_mask = row < count
    row_start = logits + row * WIDTH

    # First pass: an online softmax. With `shifted = logit - row_max`, `total` is the sum of
    # `exp(shifted)`, and `moment` is the sum of `exp(shifted) * shifted`. All are `[ROWS, 1]`.
    row_max = _capped(load_fp32(row_start, row_mask), SOFT_CAP)
    total = tl.zeros([ROWS, 1], tl.float32)
    moment = tl.zeros([ROWS, 1], tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        values = _capped(load_fp32(row_start + column, row_mask & (column < WIDTH)), SOFT_CAP)
        values = tl.where(column < WIDTH, values, -1e30)

        new_max = tl.maximum(row_max, tl.max(values, 1)[:, None])
        shifted = values - new_max
        rescale = tl.exp(row_max - new_max)
        exponentials = tl.exp(shifted)
        earlier_moment = rescale * (moment + total * (row_max - new_max))
        moment = earlier_moment + tl.sum(exponentials * shifted, 1)[:, None]
        total = rescale * total + tl.sum(exponentials, 1)[:, None]
        row_max = new_max

    target = tl.load(targets + row, row_mask, 0)
    log_total = tl.log(total)
    entropy = log_total - moment / total
    target_logit = _capped(load_fp32(row_start + target, row_mask), SOFT_CAP)
    tl.store(logprobs + row, target_logit - row_max - log_total, row_mask)
    tl.store(entropies + row, entropy, row_mask)

    # Second pass: overwrite the logits with their gradient.
    if GRADIENT:
        # Every warp must have read the target's logit before any warp overwrites it.
        tl.debug_barrier()
        for start in range(0, WIDTH, COLUMNS):
            column = start + tl.arange(0, COLUMNS)[None, :]
            mask = row_mask & (column < WIDTH)
            values = _capped(load_fp32(row_start + column, mask), SOFT_CAP)
            logprob = tl.where(mask, values - row_max - log_total, 0.0)
            probability = tl.exp(logprob)

            grad = tl.where(column == target, 1.0, 0.0) - probability
            if weights is not None:
                grad *= load_fp32(weights + 2 * row, row_mask)
                # The entropy's gradient is -p * (log p + entropy).
                entropy_weight = load_fp32(weights + 2 * row + 1, row_mask)
                grad -= entropy_weight * probability * (logprob + entropy)
            if SOFT_CAP is not None:
                # The soft cap's derivative is 1 - tanh^2.
                grad *= 1 - (values / SOFT_CAP) * (values / SOFT_CAP)
            tl.store(row_start + column, grad, mask)


@operator("logits")
def logprobs(
    logits: Tensor, targets: Tensor, soft_cap: float | None, gradient: bool, weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns the targets' log-probabilities and the rows' entropies, fp32 `[N]` each.

    With `gradient`, the logits are overwritten with the gradient of the log-probabilities. If
    `weights`, `[N, 2]`, is given too, each row's gradient is instead that of
    `weights[0] * log-probability + weights[1] * entropy`.
    """
    count, width = logits.shape
    if not logits.is_contiguous():
        raise ValueError("the logits must be contiguous")
    target_logprobs = logits.new_empty(count, dtype=torch.float32)
    entropies = logits.new_empty(count, dtype=torch.float32)
    if weights is not None:
        weights = weights.contiguous()

    tile = tiling(width, MAX_COLUMNS)
    grid = (triton.cdiv(count, tile["ROWS"]),)
    _logprobs[grid](
        logits, targets.contiguous(), weights, target_logprobs, entropies, count,
        soft_cap, gradient, width, **tile,
    )  # fmt: skip
    return target_logprobs, entropies
