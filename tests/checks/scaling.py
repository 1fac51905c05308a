"""Import, overlap checks and scoring at their usual size and at ten times that, under a cap on
memory. Each must give the right result, in a CPU time that grows in proportion."""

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

MEMORY_CAP = 1_500_000_000
# Ten is linear, and a hundred quadratic.
MOST_GROWTH = 15
PROGRAM = "```python\ndef transform(grid): return [row[::-1] for row in grid]\n```"


@dataclass(frozen=True)
class Work:
    arguments: list[str]
    # Whether what the command prints with --json is right.
    is_right: Callable[[dict[str, Any]], bool]


def mirror_tasks(count: int, seed: int) -> dict[str, Task]:
    """Of about the size of ARC-AGI-2's training tasks: four pairs, with sides of 14."""
    colours = random.Random(seed)

    def pair() -> dict[str, Grid]:
        grid = [colours.choices(range(10), k=14) for _ in range(14)]
        return {"input": grid, "output": [row[::-1] for row in grid]}

    return {
        f"{seed}-{n}": {"train": [pair(), pair(), pair()], "test": [pair()]} for n in range(count)
    }


def write(path: Path, records: list[Any]) -> str:
    with path.open("w") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
    return str(path)


def importing(folder: Path, count: int) -> Work:
    """A trace of five calls for each task, graded again and counted in tokens."""
    tasks = mirror_tasks(count, 0)

    def trace(name: str, task: Task) -> dict[str, Any]:
        messages: list[dict[str, Any]] = [{"role": "user", "content": json.dumps(task["train"])}]
        for turn in range(5):
            function = {"name": "python", "arguments": {"code": f"print(train[{turn % 3}])"}}
            turn_of = {"role": "assistant", "reasoning_content": "Let me look at the rows. " * 20}
            messages += [turn_of | {"tool_calls": [{"type": "function", "function": function}]}]
            messages += [{"role": "tool", "content": json.dumps(task["train"][turn % 3]["input"])}]
        return {"task_id": name, "messages": [*messages, {"role": "assistant", "content": PROGRAM}]}

    traces = write(folder / "traces.jsonl", [trace(*each) for each in tasks.items()])
    out, model = folder / "out.jsonl", write_description(folder / "model")
    arguments = ["traces", "import", traces, "--dedupe", f"--out={out}", f"--model={model}"]
    arguments += [f"--tasks={write(folder / 'tasks.json', [tasks])}"]
    return Work(arguments, lambda _: out.read_bytes().count(b"\n") == count)


def overlaps(folder: Path, count: int) -> Work:
    """Two sets of that size, of which every tenth task is in both."""
    ours, theirs = mirror_tasks(count, 0), mirror_tasks(count - count // 10, 1)
    theirs |= {f"copy-{name}": ours[name] for name in list(ours)[: count // 10]}
    first, second = write(folder / "ours.json", [ours]), write(folder / "theirs.json", [theirs])
    arguments = ["puzzles", "check", first, f"--against={second}"]
    return Work(arguments, lambda found: len(found["overlaps"]) == count // 10)


def scoring(folder: Path, count: int) -> Work:
    """Every second task is answered right."""
    tasks = mirror_tasks(count, 0)
    submission = {
        name: [{"attempt_1": pair["input"], "attempt_2": pair["output" if n % 2 else "input"]}]
        for n, (name, task) in enumerate(tasks.items())
        for pair in task["test"]
    }
    arguments = ["score", write(folder / "submission.json", [submission])]
    arguments += [f"--tasks={write(folder / 'tasks.json', [tasks])}"]
    return Work(arguments, lambda found: found["score"] == 0.5)


def measure(make: Callable[[Path, int], Work], count: int) -> tuple[float, int]:
    """The command's CPU seconds, those of its sandbox included, and its peak memory."""

    def cap_memory() -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))

    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as log:
        work = make(Path(scratch), count)
        line = [*COMMAND, *work.arguments, "--json"]
        with subprocess.Popen(
            line, stdout=subprocess.PIPE, stderr=log, preexec_fn=cap_memory
        ) as process:
            assert process.stdout
            printed = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        log.seek(0)
        if status != 0 or not work.is_right(json.loads(printed)):
            raise CheckError(f"at {count} it fails, or its result is wrong: {log.read()[-2000:]}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss << 10


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/scaling", description=__doc__)
    parser.add_argument("--usual", type=int, default=1000, help="tasks or traces [default: 1000]")
    usual, report = parser.parse_args().usual, Report()
    if usual < 100 or usual % 10:
        parser.error("--usual must be a multiple of 10, from 100 on")
    for what, make in [("import", importing), ("overlaps", overlaps), ("scoring", scoring)]:
        with report.step(what):
            start_up = min(measure(make, 10)[0] for _ in range(3))
            (small, _), (large, peak) = measure(make, usual), measure(make, 10 * usual)
            growth = (large - start_up) / (small - start_up)
            text = f"{small:.1f} s at {usual}, and {large:.1f} s and {peak / 1e9:.2f} GB at ten "
            text += f"times that: {growth:.1f} times, after {start_up:.1f} s to start"
            report.judge(what, 0 < growth < MOST_GROWTH, text)
    return int("FAILED" in report.counts)


if __name__ == "__main__":
    sys.exit(main())
