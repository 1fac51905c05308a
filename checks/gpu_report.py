"""The lines that scripts/gpu-check prints. A check that fails does not stop the others."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from command import CheckError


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

    @contextlib.contextmanager
    def step(self, what: str) -> Iterator[None]:
        try:
            yield
        except CheckError as error:
            self.say("FAILED", what, str(error))
