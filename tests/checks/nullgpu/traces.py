"""Reads the log of a process's calls to the null GPUs. driver/ defines each event's fields."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Event = dict[str, Any]
# The events that queue work on a GPU.
LAUNCHES = ("kernel", "product", "copy", "memset", "collective", "replay")
# The kernel that each of arc-train's training steps ends with.
END_OF_STEP = "_adamw"
# The kernel with which the built-in sampler draws each step's tokens, with plain operators or not.
DRAW = "searchsorted|_draw_tokens"


@dataclass(frozen=True)
class Trace:
    # torchrun's rank of the process, if it has one.
    rank: int | None
    events: list[Event]

    def of(self, *kinds: str) -> list[Event]:
        """The events of these kinds, in order."""
        return [event for event in self.events if event["event"] in kinds]

    def kernels(self, pattern: str) -> list[Event]:
        """The launches of kernels whose names contain the regular expression `pattern`."""
        return [event for event in self.of("kernel") if re.search(pattern, event["name"])]

    def contexts(self) -> list[int]:
        """The GPUs on which the process holds a CUDA context."""
        return [event["gpu"] for event in self.of("context")]

    def launches(self) -> int:
        return len(self.of(*LAUNCHES))

    def flops(self) -> int:
        """The FLOPs of all matrix products. Attention is not included."""
        return sum(event["flops"] for event in self.of("product"))

    def traffic_bytes(self) -> int:
        """The bytes that the launches move beside the KV cache, if the GPU `counts_traffic`."""
        return sum(event["bytes"] for event in self.of("traffic"))

    def peak_bytes(self) -> int:
        """The process's peak allocation on any one GPU, without the CUDA context."""
        return int(max(event["bytes"] for event in self.of("peak")))

    def waits(self) -> list[int]:
        """For each time that the host waits for the GPU, the number of launches before the wait.

        Waits with only downloads between them count as one wait.
        """
        positions: list[int] = []
        launches = 0
        has_work = False
        for event in self.events:
            if event["event"] in LAUNCHES:
                launches += 1
                has_work |= event.get("direction") != "download"
            elif event["event"] == "host_waits" and has_work:
                positions.append(launches)
                has_work = False
        return positions

    def after_trials(self) -> "Trace":
        """The trace without the start-up trials, in which arc-train verifies its training kernels.

        The trial of sampling follows those trials, so the first draw marks their end.
        """
        trials = self.split_after(DRAW)[0]
        return Trace(self.rank, self.events[len(trials.events) :])

    def split_after(self, pattern: str) -> list["Trace"]:
        """Splits after each of the `kernels` that match `pattern`, and drops the remainder."""
        parts = []
        start = 0
        for end, event in enumerate(self.events, 1):
            if event["event"] == "kernel" and re.search(pattern, event["name"]):
                parts.append(Trace(self.rank, self.events[start:end]))
                start = end
        return parts


def read_traces(folder: Path) -> list[Trace]:
    """A trace for each process that used a GPU, ordered by rank."""
    traces = []
    for path in folder.glob("*.jsonl"):
        process, *events = map(json.loads, path.read_text().splitlines())
        traces.append(Trace(process["rank"], events))
    return sorted(traces, key=lambda trace: trace.rank or 0)
