"""Real optimiser steps without a GPU, with `plan` held to the memory that they take."""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

from workloads import (
    COMMAND,
    GIB,
    arguments,
    compare,
    description_of,
    metrics,
    peak_of,
    predicted_peak,
    write_random_model,
    write_traces,
)

CONFIGS = Path(__file__).resolve().parents[1] / "configs"
DISK = 36 * GIB


def rehearse(folder: Path, config: str, tokens: int, settings: dict[str, object]) -> bool:
    run, traces = folder / f"run-{tokens}", folder / "traces.jsonl"
    write_traces(traces, [tokens] * 2)
    own = {"run.dir": run, "sft.data": traces, "sft.steps": 2, "sft.batch_size": 1}
    own |= {"distill.tasks": "arc-agi-1/training", "rl.tasks": "arc-agi-1/training"}
    own |= {"eval.tasks": "arc-agi-2/evaluation", "eval.overlaps": "exclude"}
    command = arguments(CONFIGS / config, own | settings)
    predicted, measured = predicted_peak(command), peak_of([*COMMAND, "sft", *command])
    for line in metrics(run, "sft"):
        print(
            *(
                f"{key} {line[key]:.5g}"
                for key in ("step", "tokens", "loss", "grad_norm", "seconds")
            ),
            sep=", ",
        )
    shutil.rmtree(run)
    return compare(f"{config} at {tokens} tokens", predicted, measured)


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/rehearse", description=__doc__)
    parser.add_argument(
        "size", choices=["14b", "small"], help="random Qwen3-14B in NF4, or SmolLM2"
    )
    parser.add_argument(
        "--model", default="Qwen/Qwen3-14B", help="has the 14B config and tokenizer"
    )
    parser.add_argument(
        "--scratch", type=Path, default=tempfile.gettempdir(), help="for 28 GiB of weights"
    )
    options = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if options.size == "14b" and shutil.disk_usage(options.scratch).free < DISK:
        parser.error(f"{options.scratch} has less than {DISK // GIB} GiB free")

    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        folder = Path(scratch).resolve()
        settings: dict[str, object]
        if options.size == "14b":
            write_random_model(description_of(options.model), folder / "model")
            settings = {"model.name": folder / "model", "model.quantization": "nf4"}
            return int(not rehearse(folder, "qwen14b.toml", 200, settings))
        # SmolLM2 has 8,192 positions.
        settings = {"model.yarn.factor": 2, "sft.max_tokens": 16_000}
        recomputing = settings | {"trainer.recompute": True}
        cases = [(1000, recomputing), (10_000, recomputing), (3000, settings)]
        cases.append((3001, settings | {"devices.memory_gb": 1.2}))
        return int(not all([rehearse(folder, "smollm2-cpu.toml", *case) for case in cases]))


if __name__ == "__main__":
    sys.exit(main())
