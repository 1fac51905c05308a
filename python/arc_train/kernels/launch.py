"""Registers kernels as torch operators, and divides a matrix's rows among a kernel's programs."""

import functools
from collections.abc import Callable
from typing import TypeAlias, TypeVar

import torch
import triton
import triton.language as tl

_LIBRARY = torch.library.Library("arc_train", "DEF")
_Function = TypeVar("_Function", bound=Callable[..., object])

# Annotations that say what a kernel's argument holds. An optional tensor's `Pointer` may be `None`.
Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Tile: TypeAlias = tl.tensor

# The number of elements that one program holds of each input: 16 for each thread of 8 warps.
TILE = 4096
# `tl.dot` accepts no dimension smaller than this.
MIN_DOT_SIZE = 16


def operator(*mutated: str) -> Callable[[_Function], _Function]:
    """A decorator that registers a function as the torch operator `arc_train::<function name>`.

    `mutated` names the arguments that the function overwrites.
    """

    def register(function: _Function) -> _Function:
        schema = torch.library.infer_schema(function, mutates_args=mutated)
        _LIBRARY.define(function.__name__ + schema)
        _LIBRARY.impl(function.__name__, _with_plain_errors(function), "CompositeExplicitAutograd")
        return function

    return register


def _with_plain_errors(function: Callable[..., object]) -> Callable[..., object]:
    """Moves the cause of a compilation error into the error's first line, the only line that users
    see. Triton's own first line gives only a place in the source."""

    @functools.wraps(function)
    def call(*arguments: object) -> object:
        try:
            return function(*arguments)
        except triton.CompilationError as error:
            innermost: BaseException = error
            while innermost.__cause__:
                innermost = innermost.__cause__
            cause = getattr(innermost, "error_message", None) or innermost
            raise RuntimeError(f"Triton cannot compile {function.__name__}: {cause}") from error

    return call


def tiling(width: int, max_columns: int | None = None) -> dict[str, int]:
    """Launch options for a kernel whose programs each hold a tile of `ROWS` by `COLUMNS`.

    A tile spans whole rows, unless `width` is more than `max_columns`.
    """
    columns = triton.next_power_of_2(min(width, max_columns or width))
    rows = max(1, TILE // columns)
    elements_per_warp = 32 * 16
    warps = min(32, rows * columns // elements_per_warp)
    return {"ROWS": rows, "COLUMNS": columns, "num_warps": warps}


@triton.jit
def program_rows(ROWS: tl.constexpr) -> Tile:
    """This program's row indices, `[ROWS, 1]`. They are 64-bit because 32-bit offsets would
    overflow past 61,680 tokens of Qwen3-14B."""
    return tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def load_fp32(pointers: Pointer, mask: Tile) -> Tile:
    """Loads a tile as fp32, with zeros where `mask` is false."""
    return tl.load(pointers, mask, 0.0).to(tl.float32)
