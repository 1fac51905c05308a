"""Shows that RL improves on SFT when both train on the same distribution of puzzles.

The puzzles come from 24 families whose rules have three steps. The model must read its tool's
output, and may repair a rejected program. The check fails unless each seed gains 10 points of
pass@1 on unseen puzzles, and a control with shuffled rewards does not.
"""

import argparse
from pathlib import Path

from composed import HELD_OUT, TRAINED, Teacher, puzzles
from proof import Proof, add_common_flags

CONFIG = Path(__file__).with_name("composed.toml")
# The rules and the number of tasks in each file that the config names.
SPLITS = {
    "cold-start": (TRAINED, 72),
    "rl": (TRAINED, 720),
    "unseen": (TRAINED, 216),
    "held-out-families": (HELD_OUT, 48),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_common_flags(parser, seeds=[0, 1], out="runs/composed")


def holds(options: argparse.Namespace) -> bool:
    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)

    for name, (rules, count) in SPLITS.items():
        (out / f"{name}.jsonl").write_text(puzzles(rules, count, name))

    with Teacher() as teacher:
        settings = [f"teacher.url={teacher.url}/v1", *options.set]
        proof = Proof(CONFIG, settings, min_gain=0.10, working_directory=out)
        gaining = proof.seeds_that_gain(options.seeds, out)
        control_gains = proof.control_gains(options.seeds[0], out)
    return gaining == len(options.seeds) and not control_gains
