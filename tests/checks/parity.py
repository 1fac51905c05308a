"""One SFT step of a real model on real traces, against peft in fp32. It fails unless the Triton
kernels in fp32 are within 1e-4, and then measures the error of each lower precision."""

import argparse
import sys
import tempfile
from pathlib import Path

from command import CheckError, Runs
from gradients import errors, first_step, next_gradient, peft_gradient, peft_model
from workloads import metrics

EXACT = {"model.dtype": "fp32"}
# The settings that change the model, and those that do not.
VARIANTS = {
    "Triton in fp32": ({}, {"model.kernels": "triton"}),
    "bf16": ({}, {"model.dtype": "bf16"}),
    "FP8": ({"model.quantization": "fp8"}, {"model.dtype": "bf16"}),
    "NF4": ({"model.quantization": "nf4"}, {"model.dtype": "bf16"}),
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/parity", description=__doc__)
    parser.add_argument("traces", type=Path, help="a few short ones, as they make one batch")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    model = Path(options.model).resolve() if Path(options.model).exists() else options.model

    worst = {}
    with tempfile.TemporaryDirectory() as scratch:
        runs = Runs(Path(scratch), {"model.name": model, "sft.data": options.traces.resolve()})
        samples = runs.samples()
        print(f"{sum(len(sample['input_ids']) for sample in samples)} tokens")
        for name, (of_model, of_step) in VARIANTS.items():
            start = first_step(runs | EXACT | of_model)
            ours = next_gradient(runs | EXACT | of_model | of_step, start)
            expected = peft_gradient(peft_model(runs, start), samples)
            worst[name], whole = errors(ours, expected)
            print(
                f"{name}: the gradient is off by {whole:.1e}, its worst matrix by "
                f"{worst[name]:.1e}; the first loss was {metrics(start, 'sft')[0]['loss']:.4f}",
                flush=True,
            )
    return 0 if worst["Triton in fp32"] < 1e-4 else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except CheckError as error:
        sys.exit(str(error))
