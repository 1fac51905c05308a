"""Compares the gradient of one SFT step, on a real model and real traces, with peft's in fp32.

The check fails unless the Triton kernels in fp32 are within a relative error of 1e-4. It also
reports the error of each lower precision.
"""

import argparse
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from command import CheckError, Runs, Settings
from gradients import errors, first_step, next_gradient, peft_gradient, peft_model
from workloads import metrics

FP32 = {"model.dtype": "fp32"}
BF16 = {"model.dtype": "bf16"}
TOLERANCE = 1e-4


@dataclass(frozen=True)
class Variant:
    # Settings that change the base model. A run cannot resume with other ones, so they apply to the
    # preparatory first step too.
    model_settings: Settings
    # Settings for the compared step alone.
    step_settings: Settings


VARIANTS = {
    "Triton in fp32": Variant({}, {"model.kernels": "triton"}),
    "bf16": Variant({}, BF16),
    "FP8": Variant({"model.quantization": "fp8"}, BF16),
    "NF4": Variant({"model.quantization": "nf4"}, BF16),
}


def compare(name: str, runs: Runs, samples: list[dict[str, Any]]) -> float:
    """Prints a variant's errors, and returns the relative error of its worst matrix."""
    variant = VARIANTS[name]
    variant_runs = runs | FP32 | variant.model_settings
    start = first_step(variant_runs)
    ours = next_gradient(variant_runs | variant.step_settings, start)
    expected = peft_gradient(peft_model(runs, start), samples)

    worst, overall = errors(ours, expected)
    first_loss = metrics(start, "sft")[0]["loss"]
    print(
        f"{name}: the gradient is off by {overall:.1e}, its worst matrix by {worst:.1e}; "
        f"the first loss was {first_loss:.4f}",
        flush=True,
    )
    return worst


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/parity", description=__doc__)
    parser.add_argument("traces", type=Path, help="a few short SFT traces, which form one batch")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    model = Path(options.model).resolve() if Path(options.model).exists() else options.model

    with tempfile.TemporaryDirectory() as scratch:
        runs = Runs(Path(scratch), {"model.name": model, "sft.data": options.traces.resolve()})
        samples = runs.samples()
        print(f"{sum(len(sample['input_ids']) for sample in samples)} tokens")
        worst_errors = {name: compare(name, runs, samples) for name in VARIANTS}
    return 0 if worst_errors["Triton in fp32"] < TOLERANCE else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except CheckError as error:
        sys.exit(str(error))
