"""The benchmark `tool_calls`: the overhead of one call to a Python environment, without a model."""

import statistics
import sys
from collections.abc import Callable
from typing import Any

CALLS_PER_EPISODE = [10, 100, 1000]
TARGET_SECONDS = 0.002


class Counter:
    """The environment under test. Each call adds 1, so the reward is the number of calls."""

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


def measure(run_workload: Callable[[dict[str, Any]], dict[str, Any]], repeats: int) -> float:
    """Returns the target time per call divided by the slowest median. Above 1 meets the target."""
    env = {"kind": "python", "class": f"{__file__}:Counter"}
    slowest = 0.0
    for calls in CALLS_PER_EPISODE:
        work = {"kind": "tool_calls", "python": sys.executable, "env": env, "calls": calls}
        answers = [run_workload(work) for _ in range(repeats)]
        if any(answer["reward"] != calls for answer in answers):
            sys.exit(f"error: tool_calls: the environment did not receive all {calls} calls")

        times = [answer["episode_seconds"] / calls for answer in answers]
        median = statistics.median(times)
        slowest = max(slowest, median)
        spread = f"{min(times) * 1e3:.3f} to {max(times) * 1e3:.3f}, {repeats} runs"
        print(f"tool_calls: {median * 1e3:.3f} ms for each of {calls} ({spread})", file=sys.stderr)
    return TARGET_SECONDS / slowest
