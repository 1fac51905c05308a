"""Runs a program, and all that it starts, on null GPUs. Without a program, it only builds them."""

import argparse
import os
from pathlib import Path

from nullgpu.machine import CARDS, FAULTS, NullGpu


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/null-gpu", description=__doc__)
    parser.add_argument("--card", choices=CARDS, default="h100")
    parser.add_argument("--count", type=int, default=1, help="how many there are [default: 1]")
    parser.add_argument("--mib", type=int, help="the memory of each, in place of the card's own")
    parser.add_argument("--fault", choices=FAULTS)
    parser.add_argument("--data", action="store_true", help="real numbers, for tiny models")
    parser.add_argument("--traces", type=Path, help="a folder for each process's events")
    parser.add_argument("program", nargs=argparse.REMAINDER)
    options = parser.parse_args()

    machine = NullGpu(options.card, options.count, options.mib, options.fault, options.data)
    environment = machine.environment(options.traces and options.traces.resolve())
    if options.program:
        os.execvpe(options.program[0], options.program, os.environ | environment)


if __name__ == "__main__":
    main()
