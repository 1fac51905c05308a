"""What the proofs of learning share: running a config's stages, and comparing checkpoints."""

import argparse
import json
import shutil
import subprocess
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from workloads import COMMAND


@dataclass(frozen=True)
class Proof:
    config: Path
    # Overrides for every run, as "key=value".
    settings: list[str]
    # The smallest gain in pass@1 that counts, on the first set of `eval.tasks`.
    min_gain: float
    working_directory: Path = Path()

    def with_settings(self, *settings: str) -> Self:
        return replace(self, settings=[*self.settings, *settings])

    def command(self, name: str, *flags: str) -> list[str]:
        overrides = [f"--set={setting}" for setting in self.settings]
        return [*COMMAND, name, str(self.config), *overrides, *flags]

    def run(self, name: str, *flags: str) -> str:
        """Runs a command of arc-train, and returns what it prints."""
        line = self.command(name, *flags)
        return subprocess.check_output(line, cwd=self.working_directory, text=True)

    def gains(self, name: str, before: str, after: str) -> bool:
        """Evaluates two checkpoints. Returns whether the second has raised pass@1 by `min_gain`,
        with the paired confidence interval above zero."""
        printed = self.run("eval", f"--checkpoint={before}", f"--checkpoint={after}", "--json")
        results_before, results_after = map(json.loads, printed.splitlines())

        for old, new in zip(results_before["sets"], results_after["sets"], strict=True):
            gain = new["versus"]["pass_at_1"]
            print(
                f"{name}: {old['pass_at_1']:.1%} to {new['pass_at_1']:.1%} of {new['tasks']} "
                f"tasks, {gain['mean']:+.1%} ({gain['low']:+.1%} to {gain['high']:+.1%}), "
                f"{new['label']}",
                flush=True,
            )

        gain = results_after["sets"][0]["versus"]["pass_at_1"]
        return bool(gain["mean"] >= self.min_gain and gain["low"] > 0)

    def rl_gains(self, name: str, stages: list[str]) -> bool:
        """Runs the stages, and compares RL's adapter with SFT's."""
        started = time.monotonic()
        for stage in stages:
            self.run(stage)
        has_gained = self.gains(name, "sft", "rl")
        print(f"{name} took {(time.monotonic() - started) / 60:.1f} minutes", flush=True)
        return has_gained

    def seeds_that_gain(self, seeds: list[int], out: Path) -> int:
        """Runs the whole pipeline on each seed, in a folder of its own below `out`."""
        count = 0
        for seed in seeds:
            proof = self.with_settings(f"run.seed={seed}", f"run.dir={out}/seed-{seed}")
            count += proof.rl_gains(f"seed {seed}", ["distill", "sft", "rl"])
        return count

    def control_gains(self, seed: int, out: Path) -> bool:
        """Repeats a seed's RL with the rewards shuffled within each group."""
        control = out / "control"
        if not control.exists():
            # The control shares the seed's SFT and its evaluation, so copy those.
            from_rl = shutil.ignore_patterns("rl", "metrics.jsonl", "tensorboard")
            shutil.copytree(out / f"seed-{seed}", control, ignore=from_rl)
        settings = [f"run.seed={seed}", f"run.dir={control}", "rl.shuffle_rewards=true"]
        return self.with_settings(*settings).rl_gains("control", ["rl"])


def add_common_flags(parser: argparse.ArgumentParser, seeds: list[int], out: str) -> None:
    parser.add_argument("--seeds", type=int, nargs="+", default=seeds)
    parser.add_argument("--out", type=Path, default=Path(out), help="the folder for the runs")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
