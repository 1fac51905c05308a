"""`scripts/rehearse cpu`: compares `plan` with the peak resident memory of SFT on SmolLM2."""

import shutil
import sys
from pathlib import Path

from command import ON_CPU, Runs
from null_runs import CONFIGS
from report import Report
from workloads import COMMAND, GIB, write_traces

# A CPU's heap and the process's own memory are less predictable than a GPU's allocator.
TOLERANCE = 0.15
# Runs its arguments as a command, and prints that command's peak resident memory in KiB. A child's
# peak starts at its parent's, so the command must be started from a small process like this one.
MEASURING_PROGRAM = """
import os, sys
pid = os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:])
_, status, usage = os.wait4(pid, 0)
print(usage.ru_maxrss)
sys.exit(status != 0)
"""


def rehearse_cpu(report: Report, scratch: Path) -> None:
    # SmolLM2's context window is 8,192 tokens, so the longest traces need YaRN.
    settings = {"model.yarn.factor": 2, "sft.max_tokens": 16_000}
    runs = Runs(scratch, settings, CONFIGS / "smollm2-cpu.toml", ON_CPU)
    for tokens in (1000, 10_000):
        _compare(report, runs | {"trainer.recompute": True}, tokens)
    _compare(report, runs, 3000)
    _compare(report, runs | {"devices.memory_gb": 1.2}, 3001)


def _compare(report: Report, runs: Runs, tokens: int) -> None:
    """Takes two SFT steps on traces of `tokens` tokens."""
    folder = runs.new_folder()
    traces = write_traces(folder / "traces.jsonl", [tokens] * 2)
    runs |= {
        "sft.data": traces,
        "sft.steps": 2,
        "sft.batch_size": 1,
        "distill.tasks": "arc-agi-1/training",
        "rl.tasks": "arc-agi-1/training",
        "eval.tasks": "arc-agi-2/evaluation",
        "eval.overlaps": "exclude",
    }

    planned = runs.plan()["peaks"][0]["bytes"]
    measured = _peak_resident_bytes(runs, [*COMMAND, "sft", *runs.arguments(folder)])
    shutil.rmtree(folder)

    error = planned / measured - 1
    text = f"planned {planned / GIB:.2f} GiB, measured {measured / GIB:.2f} ({error:+.0%})"
    report.judge(f"memory, {tokens} tokens", abs(error) <= TOLERANCE, text)


def _peak_resident_bytes(runs: Runs, command: list[str]) -> int:
    printed = runs.output([sys.executable, "-c", MEASURING_PROGRAM, *command])
    return int(printed.split()[-1]) * 1024
