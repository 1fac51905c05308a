"""What a process asked of the null GPUs. The files in driver/ say which fields each event has."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Event = dict[str, Any]
# The events that queue work on a GPU.
LAUNCHES = ("kernel", "product", "copy", "memset", "collective", "replay")
# The kernel that each of arc-train's training steps ends with.
END_OF_STEP = "_adamw"
# The kernel that its sampler draws each step's tokens with.
DRAW = "searchsorted"


@dataclass(frozen=True)
class Trace:
    # torchrun's rank of the process, if it has one.
    rank: int | None
    events: list[Event]

    def of(self, *kinds: str) -> list[Event]:
        return [event for event in self.events if event["event"] in kinds]

    def kernels(self, name: str) -> list[Event]:
        """The launches of kernels that have this in their names."""
        return [event for event in self.of("kernel") if name in event["name"]]

    def contexts(self) -> list[int]:
        """The GPUs on which the process holds a context."""
        return [event["gpu"] for event in self.of("context")]

    def launches(self) -> int:
        return len(self.of(*LAUNCHES))

    def flops(self) -> int:
        """Of all matrix products, which attention is not among."""
        return sum(event["flops"] for event in self.of("product"))

    def peak_bytes(self) -> int:
        """The most that it had allocated on one GPU, beside its context."""
        return int(max(event["bytes"] for event in self.of("peak")))

    def waits(self) -> list[int]:
        """Each place where the host waits for the GPU, as the number of launches before it. Waits
        with nothing but reading back between them count as one."""
        places: list[int] = []
        launches = 0
        has_work = False
        for event in self.events:
            if event["event"] in LAUNCHES:
                launches += 1
                has_work |= event.get("direction") != "download"
            elif event["event"] == "host_waits" and has_work:
                places.append(launches)
                has_work = False
        return places

    def after_trials(self) -> "Trace":
        """Without the start-up trials of training's operations. Sampling's trial follows them."""
        trials = self.split_after(DRAW)[0]
        return Trace(self.rank, self.events[len(trials.events) :])

    def split_after(self, kernel: str) -> list["Trace"]:
        """The stretches that each end with a launch of a kernel that has this in its name."""
        stretches = []
        start = 0
        for end, event in enumerate(self.events, 1):
            if event["event"] == "kernel" and kernel in event["name"]:
                stretches.append(Trace(self.rank, self.events[start:end]))
                start = end
        return stretches


def read_traces(folder: Path) -> list[Trace]:
    """One for each process that used a GPU, by rank."""
    traces = []
    for path in folder.glob("*.jsonl"):
        process, *events = map(json.loads, path.read_text().splitlines())
        traces.append(Trace(process["rank"], events))
    return sorted(traces, key=lambda trace: trace.rank or 0)
