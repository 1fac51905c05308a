"""Prints and counts the findings of a long check. A failed finding does not stop the check."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

from command import CheckError
from workloads import GIB

# `plan` may overestimate the reserved memory by this share, and must never underestimate it.
MEMORY_TOLERANCE = 0.05

Figures = dict[str, float]


class Report:
    def __init__(self) -> None:
        # The number of findings with each verdict.
        self.counts: Counter[str] = Counter()

    def say(self, verdict: str, what: str, text: str, figures: Figures | None = None) -> None:
        """Prints one finding. `figures` are the text's numbers, for a subclass to store."""
        self.counts[verdict] += 1
        print(f"{verdict}: {what}: {text}", flush=True)

    def judge(self, what: str, is_right: bool, text: str) -> None:
        self.say("ok" if is_right else "FAILED", what, text)

    def bound(self, what: str, error: float, bound: float) -> None:
        self.judge(what, error < bound, f"{error:.1e} (allowed {bound:.0e})")

    def memory(self, what: str, peak: dict[str, Any], reserved: float) -> None:
        """Compares one of `plan`'s peaks with the bytes that the GPU's allocator reserved."""
        # The allocator does not count the process's CUDA context.
        planned = peak["bytes"] - peak["parts"]["process"]
        excess = planned / reserved - 1
        text = f"planned {planned / GIB:.2f} GiB, reserved {reserved / GIB:.2f} ({excess:+.1%})"
        self.judge(f"memory, {what}", 0 <= excess <= MEMORY_TOLERANCE, text)

    @contextlib.contextmanager
    def step(self, what: str) -> Iterator[None]:
        """Turns a `CheckError` inside the block into a failed finding."""
        try:
            yield
        except CheckError as error:
            self.say("FAILED", what, str(error))
