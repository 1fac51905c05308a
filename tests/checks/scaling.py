"""Runs trace import, the overlap check and scoring at their usual size and at ten times that size.

Each command runs under a memory cap. It must give the right result, and its CPU time must grow
about linearly.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from command import CheckError
from report import Report
from workloads import COMMAND, write_description

Grid = list[list[int]]
Task = dict[str, list[dict[str, Grid]]]

MEMORY_CAP_BYTES = 1_500_000_000
# At ten times the size, linear code takes 10 times as long and quadratic code 100 times.
MAX_GROWTH = 15
PROGRAM = "```python\ndef transform(grid): return [row[::-1] for row in grid]\n```"


@dataclass(frozen=True)
class Workload:
    arguments: list[str]
    # Checks the object that the command prints with --json.
    is_right: Callable[[dict[str, Any]], bool]


# Writes the inputs for a number of tasks into a folder.
MakeWorkload = Callable[[Path, int], Workload]


@dataclass(frozen=True)
class Usage:
    # Includes the time of the command's sandbox.
    cpu_seconds: float
    peak_bytes: int


def mirror_tasks(count: int, seed: int) -> dict[str, Task]:
    """Tasks of about the size of ARC-AGI-2's training tasks: four pairs of 14 by 14 grids."""
    rng = random.Random(seed)

    def pair() -> dict[str, Grid]:
        grid = [rng.choices(range(10), k=14) for _ in range(14)]
        return {"input": grid, "output": [row[::-1] for row in grid]}

    return {
        f"{seed}-{number}": {"train": [pair(), pair(), pair()], "test": [pair()]}
        for number in range(count)
    }


def write_lines(path: Path, records: list[Any]) -> str:
    with path.open("w") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
    return str(path)


def solving_trace(task_id: str, task: Task) -> dict[str, Any]:
    """A trace with five tool calls and the right program."""
    messages: list[dict[str, Any]] = [{"role": "user", "content": json.dumps(task["train"])}]
    for turn in range(5):
        example = turn % 3
        function = {"name": "python", "arguments": {"code": f"print(train[{example}])"}}
        call = {
            "role": "assistant",
            "reasoning_content": "Let me look at the rows. " * 20,
            "tool_calls": [{"type": "function", "function": function}],
        }
        result = {"role": "tool", "content": json.dumps(task["train"][example]["input"])}
        messages += [call, result]
    messages.append({"role": "assistant", "content": PROGRAM})
    return {"task_id": task_id, "messages": messages}


def import_workload(folder: Path, count: int) -> Workload:
    """Imports a trace for each task, which involves grading the trace and counting its tokens."""
    tasks = mirror_tasks(count, 0)
    traces = [solving_trace(task_id, task) for task_id, task in tasks.items()]
    out = folder / "out.jsonl"
    arguments = [
        "traces",
        "import",
        write_lines(folder / "traces.jsonl", traces),
        "--dedupe",
        f"--out={out}",
        f"--model={write_description(folder / 'model')}",
        f"--tasks={write_lines(folder / 'tasks.json', [tasks])}",
    ]
    return Workload(arguments, lambda _: out.read_bytes().count(b"\n") == count)


def overlap_workload(folder: Path, count: int) -> Workload:
    """Compares two sets of `count` tasks, which have a tenth of their tasks in common."""
    shared_count = count // 10
    first = mirror_tasks(count, 0)
    second = mirror_tasks(count - shared_count, 1)
    second |= {f"copy-{task_id}": first[task_id] for task_id in list(first)[:shared_count]}

    first_path = write_lines(folder / "first.json", [first])
    second_path = write_lines(folder / "second.json", [second])
    arguments = ["puzzles", "check", first_path, f"--against={second_path}"]
    return Workload(arguments, lambda result: len(result["overlaps"]) == shared_count)


def scoring_workload(folder: Path, count: int) -> Workload:
    """Scores a submission that solves every second task."""
    tasks = mirror_tasks(count, 0)
    submission = {}
    for number, (task_id, task) in enumerate(tasks.items()):
        (pair,) = task["test"]
        second_attempt = pair["output"] if number % 2 else pair["input"]
        submission[task_id] = [{"attempt_1": pair["input"], "attempt_2": second_attempt}]

    arguments = [
        "score",
        write_lines(folder / "submission.json", [submission]),
        f"--tasks={write_lines(folder / 'tasks.json', [tasks])}",
    ]
    return Workload(arguments, lambda result: result["score"] == 0.5)


WORKLOADS = {"import": import_workload, "overlaps": overlap_workload, "scoring": scoring_workload}


def measure(make_workload: MakeWorkload, count: int) -> Usage:
    def cap_memory() -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP_BYTES, MEMORY_CAP_BYTES))

    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as log:
        workload = make_workload(Path(scratch), count)
        line = [*COMMAND, *workload.arguments, "--json"]
        with subprocess.Popen(
            line, stdout=subprocess.PIPE, stderr=log, preexec_fn=cap_memory
        ) as process:
            assert process.stdout
            printed = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)

        if status != 0 or not workload.is_right(json.loads(printed)):
            log.seek(0)
            cause = f"with {count} tasks, the command failed or gave a wrong result"
            raise CheckError(f"{cause}: {log.read()[-2000:]}")
    return Usage(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)


def check_growth(report: Report, name: str, make_workload: MakeWorkload, usual: int) -> None:
    start_up = min(measure(make_workload, 10).cpu_seconds for _ in range(3))
    small = measure(make_workload, usual)
    large = measure(make_workload, 10 * usual)

    growth = (large.cpu_seconds - start_up) / (small.cpu_seconds - start_up)
    text = (
        f"{small.cpu_seconds:.1f} s at {usual}, and {large.cpu_seconds:.1f} s and "
        f"{large.peak_bytes / 1e9:.2f} GB at ten times that: {growth:.1f} times, "
        f"after {start_up:.1f} s to start"
    )
    report.judge(name, 0 < growth < MAX_GROWTH, text)


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/scaling", description=__doc__)
    parser.add_argument(
        "--usual", type=int, default=1000, help="the usual number of tasks [default: 1000]"
    )
    usual = parser.parse_args().usual
    if usual < 100 or usual % 10:
        parser.error("--usual must be a multiple of 10, and at least 100")

    report = Report()
    for name, make_workload in WORKLOADS.items():
        with report.step(name):
            check_growth(report, name, make_workload, usual)
    return int("FAILED" in report.counts)


if __name__ == "__main__":
    sys.exit(main())
