"""Triton kernels, registered as torch operators that Rust calls by name (`ops/src/triton.rs`).

Each kernel computes in fp32 and takes any width. Widths are compile-time constants and token counts
never are, so a model compiles each kernel once. Offsets that grow with the tokens are 64-bit.
"""

import importlib
import os

_MODULES = ["adamw", "fp8", "logprobs", "nf4", "norm", "paged_attention", "rope", "swiglu"]


def load(interpret: bool) -> None:
    """Registers the operators, for GPU tensors or for CPU tensors in Triton's interpreter."""
    # Triton warns if this is left to its default, which is due to change.
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
    # Triton reads this while it is imported. Servers that we start later must not inherit it.
    os.environ["TRITON_INTERPRET"] = str(int(interpret))
    try:
        importlib.import_module("triton").knobs.runtime.interpret = interpret
    finally:
        del os.environ["TRITON_INTERPRET"]
    for name in _MODULES:
        importlib.import_module(f"{__name__}.{name}")
