"""Shows that the quickstart's RL raises pass@1 on unseen puzzles, and that the reward is the cause.

The check fails unless four seeds in five gain 15 points with an interval above zero, and a control
with shuffled rewards does not.
"""

import argparse
from pathlib import Path

from proof import Proof, add_common_flags

CONFIG = Path(__file__).parents[2] / "configs/smollm2-rl.toml"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_common_flags(parser, seeds=[0, 1, 2, 3, 4], out="runs/proof")


def holds(options: argparse.Namespace) -> bool:
    proof = Proof(CONFIG, options.set, min_gain=0.15)
    gaining = proof.seeds_that_gain(options.seeds, options.out)
    control_gains = proof.control_gains(options.seeds[0], options.out)
    return 5 * gaining >= 4 * len(options.seeds) and not control_gains
