"""Runs one of the experiments of docs/results.md, and fails unless its claim holds.

quickstart   RL raises the quickstart's score on unseen puzzles, and shuffled rewards do not.
composed     RL improves on SFT when both train on the same kind of puzzles.
guidance     On-policy distillation and hints each teach puzzles on which GRPO alone stops.
games        A small model learns the generated games.
submit       `submit` keeps its deadline and its answers, and its strategies save tokens.

`scripts/prove NAME --help` has the flags of each.
"""

import argparse
import importlib
import sys

NAMES = ["quickstart", "composed", "guidance", "games", "submit"]


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="scripts/prove",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", choices=NAMES)
    parser.add_argument("flags", nargs=argparse.REMAINDER)
    options = parser.parse_args()

    experiment = importlib.import_module(f"prove_{options.name}")
    own_parser = argparse.ArgumentParser(
        prog=f"scripts/prove {options.name}",
        description=experiment.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    experiment.add_flags(own_parser)
    return 0 if experiment.holds(own_parser.parse_args(options.flags)) else 1


if __name__ == "__main__":
    sys.exit(main())
