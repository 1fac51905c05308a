"""CPU versions of the CUDA operators that a CPU lacks, or that round differently on a CPU."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

aten = torch.ops.aten

# arc-train times its attention on 4,096 tokens at start-up, which would take a CPU minutes.
# Attention over more tokens than this limit is skipped, and gives NaN.
LONGEST_ATTENTION = 4095


def on_cpu(operator: torch._ops.OpOverload) -> Callable[..., object]:
    """The function that computes a CUDA operator on CPU tensors."""
    return _REPLACEMENTS.get(operator.overloadpacket, operator)


# Matrix products. A GPU accumulates in fp32 and rounds once. These functions return fp32, which is
# rounded once when the caller copies it into the operator's output.


def _addmm(onto: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.addmm(onto.float(), left.float(), right.float(), beta=beta, alpha=alpha)


def _addmm_in_place(onto: Tensor, left: Tensor, right: Tensor, **factors: float) -> Tensor:
    return onto.copy_(_addmm(onto, left, right, **factors))


def _scaled_mm(
    left: Tensor, right: Tensor, row_scales: Tensor, column_scales: Tensor, *_: object
) -> Tensor:
    return _mm(left, right) * row_scales * column_scales


def _mm(left: Tensor, right: Tensor) -> Tensor:
    return left.float() @ right.float()


# Attention, without dropout. q, k and v are [batch, heads, tokens, head_dim].


def _cudnn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    has_log_sum_exp: bool,
    dropout: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    """Returns the output, shaped like q, and the log-sum-exp, [batch, heads, tokens]."""
    if q.shape[2] > LONGEST_ATTENTION:
        return torch.full(q.shape, torch.nan), torch.full(q.shape[:3], torch.nan)
    in_fp32 = [x.float() for x in (q, k, v)]
    mask = None if mask is None else mask.float()
    flash = aten._scaled_dot_product_flash_attention_for_cpu
    return tuple(flash(*in_fp32, 0.0, is_causal, attn_mask=mask, scale=scale))


def _flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    return _cudnn(q, k, v, None, True, dropout, is_causal, scale)


def _backward(is_causal_at: int) -> Callable[..., object]:
    """Builds a backward pass for an operator that takes `is_causal` at `is_causal_at`."""

    def gradients(*arguments: Any, scale: float | None = None) -> object:  # noqa: ANN401
        grad, q, k, v, out, log_sum_exp = arguments[:6]
        if not (log_sum_exp.is_contiguous() and log_sum_exp.dtype == torch.float32):
            raise ValueError("a GPU's attention needs its log-sum-exp contiguous and in fp32")
        if q.shape[2] > LONGEST_ATTENTION:
            return [torch.full(x.shape, torch.nan) for x in (q, k, v)]
        in_fp32 = [x.float() for x in (grad, q, k, v, out)]
        flash = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return flash(
            *in_fp32, log_sum_exp.view(q.shape[:3]), 0.0, arguments[is_causal_at], scale=scale
        )

    return gradients


_REPLACEMENTS: dict[object, Callable[..., Any]] = {
    aten.mm: _mm,
    aten.addmm: _addmm,
    aten.addmm_: _addmm_in_place,
    aten._scaled_mm: _scaled_mm,
    aten._scaled_dot_product_flash_attention: _flash,
    aten._scaled_dot_product_cudnn_attention: _cudnn,
    # This operator has cuDNN's arguments. Its log-sum-exp is left out, because that result is
    # padded and only the operator's own backward pass reads it.
    aten._scaled_dot_product_efficient_attention: lambda *given, **rest: _cudnn(*given, **rest)[0],
    aten._scaled_dot_product_flash_attention_backward: _backward(is_causal_at=11),
    aten._scaled_dot_product_cudnn_attention_backward: _backward(is_causal_at=14),
    aten._fused_rms_norm: torch.rms_norm,
    aten._log_softmax: lambda x, dim, to_fp32: x.float().log_softmax(dim),
}


def round_bf16_in_tritons_interpreter() -> None:
    """Patches Triton's interpreter to treat bf16 as a GPU does.

    The interpreter stores bf16 as 16-bit integers. Unpatched, its casts truncate where a GPU rounds
    to nearest even, and its `dot` multiplies the integers themselves.
    """
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    original_cast = InterpreterBuilder.cast_impl
    original_dot = InterpreterBuilder.create_dot

    def cast(builder: InterpreterBuilder, x: TensorHandle, to: tl.dtype) -> TensorHandle:
        if (x.dtype.scalar, to.scalar) == (tl.float32, tl.bfloat16):
            rounded = torch.tensor(x.data).bfloat16()
            return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
        if (x.dtype.scalar, to.scalar) == (tl.bfloat16, tl.float32):
            return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        return original_cast(builder, x, to)

    def dot(
        builder: InterpreterBuilder, left: TensorHandle, right: TensorHandle, *rest: object
    ) -> TensorHandle:
        if left.dtype.scalar == tl.bfloat16:
            left = cast(builder, left, tl.float32)
            right = cast(builder, right, tl.float32)
        return original_dot(builder, left, right, *rest)

    mock.patch.object(InterpreterBuilder, "cast_impl", cast).start()
    mock.patch.object(InterpreterBuilder, "create_dot", dot).start()
