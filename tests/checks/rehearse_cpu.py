"""Two steps of SFT on SmolLM2, with `plan` held to the process's peak resident memory."""

import shutil
import sys
from pathlib import Path

from command import ON_CPU, Runs
from null_runs import CONFIGS
from report import Report
from workloads import COMMAND, GIB, write_traces

# A CPU's heap and the process's own memory are less predictable than a GPU's allocator.
TOLERANCE = 0.15


def rehearse_cpu(report: Report, scratch: Path) -> None:
    # SmolLM2 has 8,192 positions.
    settings = {"model.yarn.factor": 2, "sft.max_tokens": 16_000}
    runs = Runs(scratch, settings, CONFIGS / "smollm2-cpu.toml", ON_CPU)
    for tokens in (1000, 10_000):
        _compare(report, runs | {"trainer.recompute": True}, tokens)
    _compare(report, runs, 3000)
    _compare(report, runs | {"devices.memory_gb": 1.2}, 3001)


def _compare(report: Report, runs: Runs, tokens: int) -> None:
    folder = runs.new_folder()
    traces = write_traces(folder / "traces.jsonl", [tokens] * 2)
    runs |= {"sft.data": traces, "sft.steps": 2, "sft.batch_size": 1}
    runs |= {"distill.tasks": "arc-agi-1/training", "rl.tasks": "arc-agi-1/training"}
    runs |= {"eval.tasks": "arc-agi-2/evaluation", "eval.overlaps": "exclude"}
    planned = runs.plan()["peaks"][0]["bytes"]
    measured = _peak_of(runs, [*COMMAND, "sft", *runs.arguments(folder)])
    shutil.rmtree(folder)

    error = planned / measured - 1
    text = f"planned {planned / GIB:.2f} GiB, measured {measured / GIB:.2f} ({error:+.0%})"
    report.judge(f"memory, {tokens} tokens", abs(error) <= TOLERANCE, text)


def _peak_of(runs: Runs, command: list[str]) -> int:
    """Runs a command, and returns the most resident memory that it had."""
    # A child's count starts at its parent's, so a small process stands between.
    between = (
        "import os, sys; _, status, used = os.wait4(os.spawnv(1, sys.argv[1], sys.argv[1:]), 0)"
    )
    between += "; print(used.ru_maxrss); sys.exit(status != 0)"
    return int(runs.output([sys.executable, "-c", between, *command]).split()[-1]) * 1024
