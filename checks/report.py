"""The lines that a check prints. One that fails does not stop the others."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator

from command import CheckError
from workloads import GIB


class Report:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()

    def say(self, verdict: str, what: str, text: str) -> None:
        self.counts[verdict] += 1
        print(f"{verdict}: {what}: {text}", flush=True)

    def judge(self, what: str, is_right: bool, text: str) -> None:
        self.say("ok" if is_right else "FAILED", what, text)

    def bound(self, what: str, error: float, bound: float) -> None:
        self.judge(what, error < bound, f"{error:.1e} (allowed {bound:.0e})")

    def memory(self, what: str, planned: int, measured: float, most_gib: float = math.inf) -> None:
        error = planned / measured - 1
        text = f"planned {planned / GIB:.2f} GiB, measured {measured / GIB:.2f} ({error:+.0%})"
        self.judge(f"memory, {what}", abs(error) <= 0.15 and measured < most_gib * GIB, text)

    @contextlib.contextmanager
    def step(self, what: str) -> Iterator[None]:
        try:
            yield
        except CheckError as error:
            self.say("FAILED", what, str(error))
