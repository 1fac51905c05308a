"""What the kernels share: their registration, and the division of rows among programs."""

import functools
from collections.abc import Callable
from typing import TypeAlias, TypeVar

import torch
import triton
import triton.language as tl

_LIBRARY = torch.library.Library("arc_train", "DEF")
_Function = TypeVar("_Function", bound=Callable[..., object])

# What a kernel's arguments are. The pointer of an optional tensor may be `None`.
Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Tile: TypeAlias = tl.tensor

# The elements that one program holds of each input: 16 for each thread of 8 warps.
TILE = 4096


def operator(*mutated: str) -> Callable[[_Function], _Function]:
    """Registers a function as `arc_train::<its name>`. It overwrites the arguments named."""

    def register(function: _Function) -> _Function:
        schema = torch.library.infer_schema(function, mutates_args=mutated)
        _LIBRARY.define(function.__name__ + schema)
        _LIBRARY.impl(function.__name__, _with_plain_errors(function), "CompositeExplicitAutograd")
        return function

    return register


def _with_plain_errors(function: Callable[..., object]) -> Callable[..., object]:
    """Users see an error's first line. That of Triton's compiler has only a place in the source."""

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


def tiling(width: int, widest: int | None = None) -> dict[str, int]:
    """Launch options for tiles of `ROWS` by `COLUMNS`, which hold whole rows up to `widest`."""
    columns = triton.next_power_of_2(min(width, widest or width))
    rows = max(1, TILE // columns)
    return {"ROWS": rows, "COLUMNS": columns, "num_warps": min(32, rows * columns // 512)}


@triton.jit
def program_rows(ROWS: tl.constexpr) -> Tile:
    """This program's row numbers, `[ROWS, 1]`. In 32 bits, Qwen3-14B's offsets would overflow
    past 61,680 tokens."""
    return tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def load_fp32(pointers: Pointer, mask: Tile) -> Tile:
    return tl.load(pointers, mask, 0.0).to(tl.float32)
