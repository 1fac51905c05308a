"""Triton kernels, registered as torch operators that Rust calls by name (`ops/src/triton.rs`).

Each kernel computes in fp32 and accepts any width. Widths are compile-time constants and token
counts never are, so each kernel is compiled once for a model. Offsets that grow with the number of
tokens are 64-bit.

Shapes in comments: `T` tokens, `H` query heads, `G` key/value heads, `D` head size.
"""

import importlib
import os

_MODULES = [
    "adamw",
    "fp8",
    "logprobs",
    "lora",
    "nf4",
    "norm",
    "paged_attention",
    "rope",
    "sampling",
    "swiglu",
]


def load(interpret: bool) -> None:
    """Registers the operators. With `interpret`, Triton's interpreter runs them on the CPU."""
    # Triton warns if this is left to its default, which is due to change.
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")

    # Triton reads this variable on import. Servers that start later must not inherit the variable.
    os.environ["TRITON_INTERPRET"] = str(int(interpret))
    try:
        importlib.import_module("triton").knobs.runtime.interpret = interpret
    finally:
        del os.environ["TRITON_INTERPRET"]

    for name in _MODULES:
        importlib.import_module(f"{__name__}.{name}")
