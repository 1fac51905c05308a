"""How a CPU computes what a GPU would, where the same operator is missing there or rounds in
another way."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

aten = torch.ops.aten

# arc-train times its attention on 4,096 tokens at start-up, which would take a CPU minutes.
LONGEST_ATTENTION = 4095


def on_cpu(operator: torch._ops.OpOverload) -> Callable[..., object]:
    return _REPLACEMENTS.get(operator.overloadpacket, operator)


# Products. A GPU sums in fp32 and rounds once, as storing these results does.


def _addmm(onto: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.addmm(onto.float(), left.float(), right.float(), beta=beta, alpha=alpha)


def _scaled_mm(left: Tensor, right: Tensor, rows: Tensor, columns: Tensor, *_: object) -> Tensor:
    return _mm(left, right) * rows * columns


def _mm(left: Tensor, right: Tensor) -> Tensor:
    return left.float() @ right.float()


# Attention, without dropout.


def _cudnn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    has_log_sums: bool,
    dropout: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    """The output and the log-sums."""
    if q.shape[2] > LONGEST_ATTENTION:
        return torch.full(q.shape, torch.nan), torch.full(q.shape[:3], torch.nan)
    wide = [x.float() for x in (q, k, v)]
    mask = None if mask is None else mask.float()
    flash = aten._scaled_dot_product_flash_attention_for_cpu
    return tuple(flash(*wide, 0.0, is_causal, attn_mask=mask, scale=scale))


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
    """Of an operator that has `is_causal` in that place, after six tensors and others."""

    def gradients(*arguments: Any, scale: float | None = None) -> object:  # noqa: ANN401
        grad, q, k, v, out, log_sums = arguments[:6]
        if not (log_sums.is_contiguous() and log_sums.dtype == torch.float32):
            raise ValueError("a GPU's attention takes its log-sums contiguous and in fp32")
        if q.shape[2] > LONGEST_ATTENTION:
            return [torch.full(x.shape, torch.nan) for x in (q, k, v)]
        wide = [x.float() for x in (grad, q, k, v, out)]
        flash = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return flash(*wide, log_sums.view(q.shape[:3]), 0.0, arguments[is_causal_at], scale=scale)

    return gradients


_REPLACEMENTS: dict[object, Callable[..., Any]] = {
    aten.mm: _mm,
    aten.addmm: _addmm,
    aten.addmm_: lambda onto, *rest, **factors: onto.copy_(_addmm(onto, *rest, **factors)),
    aten._scaled_mm: _scaled_mm,
    aten._scaled_dot_product_flash_attention: _flash,
    aten._scaled_dot_product_cudnn_attention: _cudnn,
    # It has cuDNN's arguments, and pads its log-sums, which only its own backward pass reads.
    aten._scaled_dot_product_efficient_attention: lambda *given, **rest: _cudnn(*given, **rest)[0],
    aten._scaled_dot_product_flash_attention_backward: _backward(is_causal_at=11),
    aten._scaled_dot_product_cudnn_attention_backward: _backward(is_causal_at=14),
    aten._fused_rms_norm: torch.rms_norm,
    aten._log_softmax: lambda x, dim, to_fp32: x.float().log_softmax(dim),
}


def round_bf16_in_tritons_interpreter() -> None:
    """The interpreter holds bf16 as 16-bit integers. It truncates where a GPU rounds to nearest
    even, and its `dot` multiplies those integers."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    usual_cast = InterpreterBuilder.cast_impl
    usual_dot = InterpreterBuilder.create_dot

    def cast(builder: InterpreterBuilder, x: TensorHandle, to: tl.dtype) -> TensorHandle:
        if (x.dtype.scalar, to.scalar) == (tl.float32, tl.bfloat16):
            rounded = torch.tensor(x.data).bfloat16()
            return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
        if (x.dtype.scalar, to.scalar) == (tl.bfloat16, tl.float32):
            return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        return usual_cast(builder, x, to)

    def dot(
        builder: InterpreterBuilder, left: TensorHandle, right: TensorHandle, *rest: object
    ) -> TensorHandle:
        if left.dtype.scalar == tl.bfloat16:
            left = cast(builder, left, tl.float32)
            right = cast(builder, right, tl.float32)
        return usual_dot(builder, left, right, *rest)

    mock.patch.object(InterpreterBuilder, "cast_impl", cast).start()
    mock.patch.object(InterpreterBuilder, "create_dot", dot).start()
