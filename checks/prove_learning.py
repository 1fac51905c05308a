"""Runs a config through distill, sft, rl and eval on each seed, and then a control: the first
seed's RL again, with rewards shuffled within each group. It fails unless every seed gains, and the
control does not."""

import argparse
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

LEAST_GAIN = 0.15


def gains(name: str, folder: Path, config: list[str], stages: list[str]) -> bool:
    """Whether RL raises pass@1 by enough, with a paired interval above zero."""
    started = time.monotonic()

    def run(command: str, *more: str) -> str:
        line = [sys.executable, "-m", "arc_train", command, *config, f"--set=run.dir={folder}"]
        return subprocess.run([*line, *more], stdout=subprocess.PIPE, text=True, check=True).stdout

    for stage in stages:
        run(stage)
    lines = run("eval", "--checkpoint=sft", "--checkpoint=rl", "--json").splitlines()
    before, after = map(json.loads, lines)
    gain = after["versus"]["pass_at_1"]
    print(
        f"{name}: {before['pass_at_1']:.1%} to {after['pass_at_1']:.1%} of {after['tasks']} tasks, "
        f"{gain['mean']:+.1%} ({gain['low']:+.1%} to {gain['high']:+.1%}), "
        f"{(time.monotonic() - started) / 60:.1f} minutes",
        flush=True,
    )
    return bool(gain["mean"] >= LEAST_GAIN and gain["low"] > 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--out", type=Path, default=Path("runs/proof"), help="holds the runs")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()

    common = [options.config, *(f"--set={setting}" for setting in options.set)]
    configs = {seed: [*common, f"--set=run.seed={seed}"] for seed in options.seeds}
    learnt = [
        gains(f"seed {seed}", options.out / f"seed-{seed}", config, ["distill", "sft", "rl"])
        for seed, config in configs.items()
    ]
    first, control = options.seeds[0], options.out / "control"
    if not control.exists():
        # The cold start and its evaluation are the same, and need not be made again.
        later = shutil.ignore_patterns("rl", "metrics.jsonl", "tensorboard")
        shutil.copytree(options.out / f"seed-{first}", control, ignore=later)
    shuffled = [*configs[first], "--set=rl.shuffle_rewards=true"]
    return 0 if not gains("control", control, shuffled, ["rl"]) and all(learnt) else 1


if __name__ == "__main__":
    sys.exit(main())
