"""Runs a config through distill, sft, rl and eval on each seed, and then a control: the first
seed's RL again, with rewards shuffled within each group. It fails unless every seed gains, and the
control does not."""

import argparse
import json
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Proof:
    config: Path
    settings: list[str]
    # In pass@1, on the first set of `eval.tasks`.
    least_gain: float
    # Where the commands run.
    folder: Path = Path()

    def holds(self, seeds: list[int], out: Path) -> bool:
        stages = ["distill", "sft", "rl"]
        learnt = [
            self.gains(f"seed {n}", out / f"seed-{n}", stages, f"run.seed={n}") for n in seeds
        ]
        first, control = seeds[0], out / "control"
        if not control.exists():
            # The cold start and its evaluation are the same, and need not be made again.
            later = shutil.ignore_patterns("rl", "metrics.jsonl", "tensorboard")
            shutil.copytree(out / f"seed-{first}", control, ignore=later)
        shuffled = [f"run.seed={first}", "rl.shuffle_rewards=true"]
        return not self.gains("control", control, ["rl"], *shuffled) and all(learnt)

    def gains(self, name: str, run_dir: Path, stages: list[str], *settings: str) -> bool:
        """Whether RL raises pass@1 by enough, with a paired interval above zero."""
        started = time.monotonic()
        flags = [f"--set={each}" for each in (*self.settings, *settings, f"run.dir={run_dir}")]

        def run(command: str, *more: str) -> str:
            line = [sys.executable, "-m", "arc_train", command, str(self.config), *flags, *more]
            return subprocess.check_output(line, cwd=self.folder, text=True)

        for stage in stages:
            run(stage)
        lines = run("eval", "--checkpoint=sft", "--checkpoint=rl", "--json").splitlines()
        befores, afters = (json.loads(line)["sets"] for line in lines)
        for before, after in zip(befores, afters, strict=True):
            gain = after["versus"]["pass_at_1"]
            print(
                f"{name}: {before['pass_at_1']:.1%} to {after['pass_at_1']:.1%} of "
                f"{after['tasks']} tasks, {gain['mean']:+.1%} ({gain['low']:+.1%} to "
                f"{gain['high']:+.1%}), {after['label']}"
            )
        print(f"{name} took {(time.monotonic() - started) / 60:.1f} minutes", flush=True)
        gain = afters[0]["versus"]["pass_at_1"]
        return bool(gain["mean"] >= self.least_gain and gain["low"] > 0)


def parser(description: str | None, out: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--out", type=Path, default=Path(out), help="holds the runs")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    return parser


def main() -> int:
    arguments = parser(__doc__, "runs/proof")
    arguments.add_argument("config", type=Path)
    options = arguments.parse_args()
    return 0 if Proof(options.config, options.set, 0.15).holds(options.seeds, options.out) else 1


if __name__ == "__main__":
    sys.exit(main())
