"""The benchmark's row `tool_calls`: what a call of a user's class costs, beside the model."""

import statistics
import sys
from collections.abc import Callable
from typing import Any

COUNTS = [10, 100, 1000]
TARGET_SECONDS = 0.002


class Counter:
    def reset(self) -> None:
        self.total = 0

    def add(self, n: int) -> int:
        """Adds to the total.

        Args:
            n: How much.
        """
        self.total += n
        return self.total

    def get_reward(self) -> float:
        return self.total


def measure(ours: Callable[[dict[str, Any]], dict[str, Any]], repeats: int) -> float:
    """Returns the target over the slowest time for a call, which is above 1 where it is met."""
    env, slowest = {"kind": "python", "class": f"{__file__}:Counter"}, 0.0
    for calls in COUNTS:
        work = {"kind": "tool_calls", "python": sys.executable, "env": env, "calls": calls}
        answers = [ours(work) for _ in range(repeats)]
        if any(answer["reward"] != calls for answer in answers):
            sys.exit(f"error: tool_calls: not all of {calls} calls arrived")
        times = [answer["episode_seconds"] / calls for answer in answers]
        slowest = max(slowest, median := statistics.median(times))
        spread = f"{min(times) * 1e3:.3f} to {max(times) * 1e3:.3f}, {repeats} runs"
        print(f"tool_calls: {median * 1e3:.3f} ms for each of {calls} ({spread})", file=sys.stderr)
    return TARGET_SECONDS / slowest
