"""Measures the sampler gap of a real model, with the default KV cache and with the FP8 cache.

The gap is the absolute difference between the sampler's and the trainer's log-probability of a
sampled token. It is taken from the first step of RL, in bf16 and at temperature 1. Both caches get
the same tasks and seeds, though their episodes part at the first token that they draw differently.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from command import STAND_IN_REWARD, CheckError, Runs, Settings
from workloads import metrics

ONE_RL_STEP: Settings = STAND_IN_REWARD | {
    "model.dtype": "bf16",
    "rl.start_from": "base",
    "rl.steps": 1,
    "rl.groups": 8,
    "rl.group_size": 4,
    "rl.tasks": {"generate": {"count": 8, "max_side": 5, "seed": 2}},
    "harness.prompt": "brief",
    "episode.max_tokens": 768,
    "episode.answer_tokens": 64,
    "sampler.deterministic": True,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/sampler-gap", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    model = Path(options.model).resolve() if Path(options.model).exists() else options.model

    with tempfile.TemporaryDirectory() as scratch:
        runs = Runs(Path(scratch), ONE_RL_STEP | {"model.name": model, "run.seed": options.seed})
        for cache_dtype in ("auto", "fp8"):
            (step,) = metrics((runs | {"sampler.cache_dtype": cache_dtype}).run("rl"), "rl")
            print(
                f"sampler.cache_dtype = {cache_dtype}: over {step['trained_tokens']} tokens, "
                f"the gap is {step['sampler_gap']:.4f} on average, "
                f"and {step['sampler_gap_p95']:.4f} at the 95th percentile",
                flush=True,
            )


if __name__ == "__main__":
    try:
        main()
    except CheckError as error:
        sys.exit(str(error))
