"""Runs a program and its child processes on null GPUs, which are mocks of the CUDA libraries.

Without a program, the script only compiles the mocks.
"""

import argparse
import os
from pathlib import Path

from nullgpu.machine import CARDS, FAULTS, NullGpu


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/null-gpu", description=__doc__)
    parser.add_argument("--card", choices=CARDS, default="h100")
    parser.add_argument("--count", type=int, default=1, help="the number of cards [default: 1]")
    parser.add_argument("--mib", type=int, help="each card's memory [default: the real card's]")
    parser.add_argument("--fault", choices=FAULTS, help="imitate a broken machine")
    parser.add_argument("--data", action="store_true", help="compute real results; for tiny models")
    parser.add_argument("--traces", type=Path, help="a folder in which each process logs events")
    parser.add_argument("program", nargs=argparse.REMAINDER)
    options = parser.parse_args()

    machine = NullGpu(options.card, options.count, options.mib, options.fault, options.data)
    environment = machine.environment(options.traces and options.traces.resolve())
    if options.program:
        os.execvpe(options.program[0], options.program, os.environ | environment)


if __name__ == "__main__":
    main()
