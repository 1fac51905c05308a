"""Shows that RL raises pass@1 on unseen puzzles, and that the gain comes from the reward.

The script runs a config through distill, sft, rl and eval on each seed. As a control, it then
repeats the first seed's RL with the rewards shuffled within each group. The check fails unless
every seed gains and the control does not.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from workloads import COMMAND


@dataclass(frozen=True)
class Proof:
    config: Path
    # Overrides for every run, as "key=value".
    settings: list[str]
    # The smallest gain in pass@1 that counts, on the first set of `eval.tasks`.
    min_gain: float
    working_directory: Path = Path()

    def holds(self, seeds: list[int], out: Path) -> bool:
        """Runs every seed and the control, each in its own folder below `out`."""
        seeds_gain = []
        for seed in seeds:
            stages = ["distill", "sft", "rl"]
            run_dir = out / f"seed-{seed}"
            seeds_gain.append(self.gains(f"seed {seed}", run_dir, stages, f"run.seed={seed}"))

        control = out / "control"
        if not control.exists():
            # The control shares the first seed's SFT and its evaluation, so copy those.
            from_rl = shutil.ignore_patterns("rl", "metrics.jsonl", "tensorboard")
            shutil.copytree(out / f"seed-{seeds[0]}", control, ignore=from_rl)
        shuffled = [f"run.seed={seeds[0]}", "rl.shuffle_rewards=true"]
        control_gains = self.gains("control", control, ["rl"], *shuffled)

        return all(seeds_gain) and not control_gains

    def gains(self, name: str, run_dir: Path, stages: list[str], *settings: str) -> bool:
        """Runs the stages and evaluates. Returns whether RL raised pass@1 over SFT by `min_gain`,
        with the paired confidence interval above zero."""
        started = time.monotonic()
        all_settings = [*self.settings, *settings, f"run.dir={run_dir}"]
        overrides = [f"--set={setting}" for setting in all_settings]

        def arc_train(command: str, *flags: str) -> str:
            line = [*COMMAND, command, str(self.config), *overrides, *flags]
            return subprocess.check_output(line, cwd=self.working_directory, text=True)

        for stage in stages:
            arc_train(stage)
        printed = arc_train("eval", "--checkpoint=sft", "--checkpoint=rl", "--json")
        sft_result, rl_result = map(json.loads, printed.splitlines())

        for before, after in zip(sft_result["sets"], rl_result["sets"], strict=True):
            gain = after["versus"]["pass_at_1"]
            print(
                f"{name}: {before['pass_at_1']:.1%} to {after['pass_at_1']:.1%} of "
                f"{after['tasks']} tasks, {gain['mean']:+.1%} ({gain['low']:+.1%} to "
                f"{gain['high']:+.1%}), {after['label']}"
            )
        print(f"{name} took {(time.monotonic() - started) / 60:.1f} minutes", flush=True)

        gain = rl_result["sets"][0]["versus"]["pass_at_1"]
        return bool(gain["mean"] >= self.min_gain and gain["low"] > 0)


def argument_parser(description: str | None, default_out: str) -> argparse.ArgumentParser:
    """The flags that this script shares with prove_composed.py."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument(
        "--out", type=Path, default=Path(default_out), help="the folder for the runs"
    )
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    return parser


def main() -> int:
    parser = argument_parser(__doc__, "runs/proof")
    parser.add_argument("config", type=Path)
    options = parser.parse_args()

    proof = Proof(options.config, options.set, min_gain=0.15)
    return 0 if proof.holds(options.seeds, options.out) else 1


if __name__ == "__main__":
    sys.exit(main())
