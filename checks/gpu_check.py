"""Parity, memory and speed of the installed arc-train on a CUDA machine, with random weights.
It needs no network."""

import argparse
import os
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers
from command import CheckError, Runs
from gpu_parity import check_parity
from gpu_sampling import check_sampling
from gpu_speed import check_speed
from report import Report
from workloads import description_of, write_description, write_random_model

PARTS = ["parity", "sampling", "speed"]
# Qwen3-14B's heads, five to a group.
SMALL = {"hidden_size": 320, "intermediate_size": 1088, "num_hidden_layers": 3}
SMALL |= {"num_attention_heads": 10, "num_key_value_heads": 2}
TINY = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 32}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 288}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("--model", help="has a config and a tokenizer [default: Qwen3-14B's sizes]")
    parser.add_argument("--scratch", default=tempfile.gettempdir(), help="for 28 GiB of weights")
    parser.add_argument("--only", choices=PARTS, help="`speed` is training's, with its memory")
    parser.add_argument("--vllm", metavar="PYTHON", help="an interpreter that has vLLM")
    parser.add_argument("--minutes", type=float, help="what is left then fails [default: 15]")
    parser.add_argument("--dry-run", action="store_true", help="every step, tiny, on the CPU")
    options = parser.parse_args()
    if options.dry_run and options.model:
        parser.error("a dry run has a model of its own")
    return options


def main() -> int:
    options, report, started = parse(), Report(), time.monotonic()
    transformers.logging.disable_progress_bar()
    is_dry = options.dry_run
    if not (is_dry or torch.cuda.is_available()):
        sys.exit("error: there is no CUDA device here\nhint: --dry-run tries each step on the CPU")
    minutes = options.minutes or (None if is_dry else 15)
    print("A dry run" if is_dry else torch.cuda.get_device_name(), "with torch", torch.__version__)

    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        folder = Path(scratch).resolve()
        if options.model:
            description = description_of(options.model)
        else:
            description = write_description(folder / "description")
        os.environ["HF_HUB_OFFLINE"] = "1"

        def with_model(name: str, sizes: dict[str, int]) -> Runs:
            if not (folder / name).exists():
                write_random_model(description, folder / name, **(TINY if is_dry else sizes))
            deadline = minutes and started + 60 * minutes
            runs = Runs(folder, {"model.name": folder / name}, is_dry, deadline)
            if not is_dry and "GPU" not in runs.plan()["runtime"]:
                raise CheckError("torch sees a GPU, but arc-train runs on the CPU")
            return runs

        parts = [options.only] if options.only else PARTS
        if "parity" in parts:
            with report.step("parity"):
                runs = with_model("small", SMALL)
                # On a GPU the prompt, and the rest of one trace, are long enough for cuDNN.
                lengths = [101, 110, 131] if is_dry else [1701, 1810, 2331]
                check_parity(report, runs, lengths, 1 if is_dry else 4)
        if "sampling" in parts:
            with report.step("sampling"):
                vllm = options.vllm or (sys.executable if find_spec("vllm") else None)
                check_sampling(report, with_model("whole", {}), vllm)
        if "speed" in parts:
            with report.step("speed"):
                lengths = [64, 128, 256] if is_dry else [2048, 8192, 32_768]
                check_speed(report, with_model("whole", {}), lengths, lengths[-1] * 5 // 4)

    counts = ", ".join(f"{count} {verdict}" for verdict, count in report.counts.items())
    print(f"{counts}, in {(time.monotonic() - started) / 60:.1f} minutes")
    return int("FAILED" in report.counts)


if __name__ == "__main__":
    sys.exit(main())
