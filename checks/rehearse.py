"""Real optimiser steps without a GPU, with `plan` held to the memory that they take."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from command import Runs, Settings
from report import Report
from workloads import COMMAND, GIB, description_of, metrics, write_random_model, write_traces

CONFIGS = Path(__file__).resolve().parents[1] / "configs"
DISK = 36 * GIB


def peak_of(command: list[str]) -> int:
    """Runs a command, and returns the most resident memory that it had."""
    # A child's count starts at its parent's, so a small process stands between.
    between = (
        "import os, sys; _, status, used = os.wait4(os.spawnv(1, sys.argv[1], sys.argv[1:]), 0)"
    )
    between += "; print(used.ru_maxrss); sys.exit(status != 0)"
    run = subprocess.run(
        [sys.executable, "-c", between, *command], stdout=subprocess.PIPE, check=True
    )
    return int(run.stdout.split()[-1]) * 1024


def rehearse(report: Report, runs: Runs, tokens: int) -> None:
    folder = runs.new_folder()
    traces = write_traces(folder / "traces.jsonl", [tokens] * 2)
    runs |= {"sft.data": traces, "sft.steps": 2, "sft.batch_size": 1}
    runs |= {"distill.tasks": "arc-agi-1/training", "rl.tasks": "arc-agi-1/training"}
    runs |= {"eval.tasks": "arc-agi-2/evaluation", "eval.overlaps": "exclude"}
    planned = runs.plan()["peaks"][0]["bytes"]
    measured = peak_of([*COMMAND, "sft", *runs.arguments(folder)])
    for line in metrics(folder / "run", "sft"):
        keys = ("step", "tokens", "loss", "grad_norm", "seconds")
        print(", ".join(f"{key} {line[key]:.5g}" for key in keys))
    shutil.rmtree(folder)
    report.memory(f"{tokens} tokens", planned, measured)


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/rehearse", description=__doc__)
    parser.add_argument("size", choices=["14b", "small"], help="random Qwen3 in NF4, or SmolLM2")
    parser.add_argument("--model", default="Qwen/Qwen3-14B", help="has the config and tokenizer")
    parser.add_argument("--scratch", default=tempfile.gettempdir(), help="for 28 GiB of weights")
    options = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if options.size == "14b" and shutil.disk_usage(options.scratch).free < DISK:
        parser.error(f"{options.scratch} has less than {DISK // GIB} GiB free")

    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        folder, report = Path(scratch).resolve(), Report()
        if options.size == "14b":
            write_random_model(description_of(options.model), folder / "model")
            settings: Settings = {"model.name": folder / "model", "model.quantization": "nf4"}
            rehearse(report, Runs(folder, settings, config=CONFIGS / "qwen14b.toml"), 200)
        else:
            # SmolLM2 has 8,192 positions.
            settings = {"model.yarn.factor": 2, "sft.max_tokens": 16_000}
            runs = Runs(folder, settings, config=CONFIGS / "smollm2-cpu.toml")
            for tokens in (1000, 10_000):
                rehearse(report, runs | {"trainer.recompute": True}, tokens)
            rehearse(report, runs, 3000)
            rehearse(report, runs | {"devices.memory_gb": 1.2}, 3001)
    return int("FAILED" in report.counts)


if __name__ == "__main__":
    sys.exit(main())
