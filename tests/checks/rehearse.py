"""Runs the Qwen3-14B presets on null GPUs, and compares their memory use with `plan`."""

import argparse
import sys
import tempfile
from pathlib import Path

from command import Runs
from rehearse_cpu import rehearse_cpu
from rehearse_memory import PRESETS, rehearse_many_steps, rehearse_memory
from rehearse_node import rehearse_node
from rehearse_nodes import rehearse_nodes
from report import Report
from workloads import description_of, write_empty_model

PARTS = {
    "node": "the README's commands on eight null H100s",
    "nodes": "RL on two nodes of eight null H100s, with every checkpoint scored",
    "memory": "each preset's plan against the allocator of a null GPU",
    "steps": "200 RL steps on a null L4",
    "cpu": "SmolLM2's plan against a CPU's resident memory",
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/rehearse", description=__doc__)
    parts_help = "; ".join(f"{part}: {description}" for part, description in PARTS.items())
    parser.add_argument("part", choices=PARTS, help=parts_help)
    parser.add_argument(
        "--model",
        default="Qwen/Qwen3-14B",
        help="the hub id or folder that supplies the config and tokenizer",
    )
    options = parser.parse_args()

    report = Report()
    with tempfile.TemporaryDirectory() as scratch, report.step(options.part):
        folder = Path(scratch).resolve()
        if options.part == "cpu":
            rehearse_cpu(report, folder)
        else:
            # The part `node` reads the weights from their files, as a user's run does.
            fill_on_device = options.part != "node"
            description = description_of(options.model)
            model = write_empty_model(description, folder / "model", fill_on_device=fill_on_device)
            rehearse_on_null_gpus(report, options.part, Runs(folder, {"model.name": model}))
    return int("FAILED" in report.counts)


def rehearse_on_null_gpus(report: Report, part: str, runs: Runs) -> None:
    if part == "node":
        rehearse_node(report, runs)
    elif part == "nodes":
        rehearse_nodes(report, runs)
    elif part == "steps":
        rehearse_many_steps(report, runs)
    else:
        for preset in PRESETS:
            rehearse_memory(report, runs, preset)


if __name__ == "__main__":
    sys.exit(main())
