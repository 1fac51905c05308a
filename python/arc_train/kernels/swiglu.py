"""SwiGLU, `silu(gate) * up`. Each row of the contiguous input `gate_up`, `[T, 2 * width]`, holds
the gate and then the up projection."""

import triton
import triton.language as tl
from torch import Tensor

from .launch import Pointer, Scalar, load_fp32, operator, program_rows, tiling

# A wider row is divided among several programs.
MAX_COLUMNS = 1024


@triton.jit(do_not_specialize=["tokens"])
def _swiglu(
    gate_up: Pointer, out: Pointer,
    tokens: Scalar,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = program_rows(ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    gate_pointers = gate_up + row * (2 * WIDTH) + column
    mask = (row < tokens) & (column < WIDTH)

    gate = load_fp32(gate_pointers, mask)
    up = load_fp32(gate_pointers + WIDTH, mask)
    tl.store(out + row * WIDTH + column, gate * tl.sigmoid(gate) * up, mask)


@triton.jit(do_not_specialize=["tokens"])
def _swiglu_backward(
    gate_up: Pointer, grad_out: Pointer,
    tokens: Scalar,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = program_rows(ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    gate_pointers = gate_up + row * (2 * WIDTH) + column
    mask = (row < tokens) & (column < WIDTH)

    gate = load_fp32(gate_pointers, mask)
    up = load_fp32(gate_pointers + WIDTH, mask)
    grad = load_fp32(grad_out + row * WIDTH + column, mask)
    sigmoid = tl.sigmoid(gate)

    # The gate's gradient, the up projection's gradient, and the recomputed forward result.
    tl.store(gate_pointers, grad * up * sigmoid * (1 + gate * (1 - sigmoid)), mask)
    tl.store(gate_pointers + WIDTH, grad * gate * sigmoid, mask)
    tl.store(grad_out + row * WIDTH + column, gate * sigmoid * up, mask)


def _launch(kernel: triton.JITFunction, gate_up: Tensor, out_or_grad: Tensor) -> None:
    """Launches either kernel. `out_or_grad`, `[T, width]`, is the output or its gradient."""
    tokens, width = out_or_grad.shape
    if not (gate_up.is_contiguous() and out_or_grad.is_contiguous()):
        raise ValueError("SwiGLU takes contiguous tensors")

    tile = tiling(width, MAX_COLUMNS)
    grid = (triton.cdiv(tokens, tile["ROWS"]), triton.cdiv(width, tile["COLUMNS"]))
    kernel[grid](gate_up, out_or_grad, tokens, width, **tile)


@operator()
def swiglu(gate_up: Tensor) -> Tensor:
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    _launch(_swiglu, gate_up, out)
    return out


@operator("gate_up", "grad_out")
def swiglu_backward(gate_up: Tensor, grad_out: Tensor) -> None:
    """Overwrites `gate_up` with its gradient, and `grad_out` with the forward result."""
    _launch(_swiglu_backward, gate_up, grad_out)
