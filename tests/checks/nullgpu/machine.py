"""Describes a machine with null GPUs, and the environment variables that run a program on it."""

import os
from dataclasses import dataclass
from pathlib import Path

from nullgpu.build import build

CARDS = ["h100", "h200", "a100", "l4"]
FAULTS = ["old-driver", "broken-cudnn"]
# `<|im_end|>` in Qwen3's vocabulary.
QWEN3_STOP_TOKEN = 151_645


@dataclass(frozen=True)
class NullGpu:
    card: str = "h100"
    count: int = 1
    # Overrides the real card's amount of memory.
    memory_mib: int | None = None
    # One of `FAULTS`.
    fault: str | None = None
    # Compute every result on the CPU. Otherwise, every value that the host reads back is zero.
    with_data: bool = False
    # Without data, also trace the bytes that each launch moves.
    counts_traffic: bool = False
    # Without data, the built-in sampler draws digits, and ends a turn with this token.
    stop_token: int = QWEN3_STOP_TOKEN
    # The mean length of such a turn.
    turn_tokens: int = 20

    def environment(self, traces: Path | None = None) -> dict[str, str]:
        """The variables to add to a program's environment. Compiles the stand-ins if necessary.

        If `traces` is given, each of the program's processes writes its trace into that folder.
        """
        built = build()
        variables = {
            "LD_PRELOAD": f"{built}/libcuda.so.1:{built}/libnvidia-ml.so.1",
            "TRITON_LIBCUDA_PATH": built,
            # Compiled kernels stay out of the caches that a real GPU would use.
            "TRITON_CACHE_DIR": built / "triton",
            "PYTORCH_KERNEL_CACHE_PATH": built,
            "NULLGPU_CARD": self.card,
            "NULLGPU_COUNT": self.count,
            "NULLGPU_MIB": self.memory_mib,
            "NULLGPU_FAULT": self.fault,
            "NULLGPU_STOP_TOKEN": self.stop_token,
            "NULLGPU_TURN_TOKENS": self.turn_tokens,
            "NULLGPU_TRACE": traces,
        }

        if self.with_data or self.counts_traffic:
            package = Path(__file__).resolve().parent
            paths = [package / "startup", package.parent, os.environ.get("PYTHONPATH")]
            variables["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
        if self.with_data:
            variables["NULLGPU_DATA"] = 1
            # Turn off torch's own Triton kernels, which the interpreter would run on GPU addresses.
            variables["TORCH_DISABLE_NATIVE_JIT"] = 1

        if traces:
            traces.mkdir(parents=True, exist_ok=True)
        return {name: str(value) for name, value in variables.items() if value is not None}
