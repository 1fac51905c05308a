"""`silu(gate) * up`, from contiguous rows that hold the gate and then the up projection."""

import triton
import triton.language as tl
from torch import Tensor

from .launch import Pointer, Scalar, load_fp32, operator, program_rows, tiling

WIDEST = 1024


@triton.jit(do_not_specialize=["tokens"])
def _swiglu(
    gate_up: Pointer, out: Pointer,
    tokens: Scalar,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column = program_rows(ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    at, mask = gate_up + row * (2 * WIDTH) + column, (row < tokens) & (column < WIDTH)
    gate, up = load_fp32(at, mask), load_fp32(at + WIDTH, mask)
    tl.store(out + row * WIDTH + column, gate * tl.sigmoid(gate) * up, mask)


@triton.jit(do_not_specialize=["tokens"])
def _swiglu_backward(
    gate_up: Pointer, grad_out: Pointer,
    tokens: Scalar,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column = program_rows(ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    at, mask = gate_up + row * (2 * WIDTH) + column, (row < tokens) & (column < WIDTH)
    gate, up = load_fp32(at, mask), load_fp32(at + WIDTH, mask)
    grad, sigmoid = load_fp32(grad_out + row * WIDTH + column, mask), tl.sigmoid(gate)
    tl.store(at, grad * up * sigmoid * (1 + gate * (1 - sigmoid)), mask)
    tl.store(at + WIDTH, grad * gate * sigmoid, mask)
    tl.store(grad_out + row * WIDTH + column, gate * sigmoid * up, mask)


def _launch(kernel: triton.JITFunction, gate_up: Tensor, other: Tensor) -> None:
    (tokens, width), tile = other.shape, tiling(other.shape[1], WIDEST)
    if not (gate_up.is_contiguous() and other.is_contiguous()):
        raise ValueError("SwiGLU takes contiguous tensors")
    grid = (triton.cdiv(tokens, tile["ROWS"]), triton.cdiv(width, tile["COLUMNS"]))
    kernel[grid](gate_up, other, tokens, width, **tile)


@operator()
def swiglu(gate_up: Tensor) -> Tensor:
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    _launch(_swiglu, gate_up, out)
    return out


@operator("gate_up", "grad_out")
def swiglu_backward(gate_up: Tensor, grad_out: Tensor) -> None:
    """Overwrites `gate_up` with its gradient, and `grad_out` with the forward result."""
    _launch(_swiglu_backward, gate_up, grad_out)
