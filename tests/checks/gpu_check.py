"""Checks the installed arc-train on a CUDA machine: parity, memory and speed, on random weights.

It needs no network, and writes each result to a file as it comes. A call ends after `--seconds`,
and the next one goes on from there. The exit status is 1 if a check has failed, and else 3 while
some are still to run.
"""

import argparse
import ctypes
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

from command import CheckError
from gpu_checklist import CHECKS, Check
from gpu_machine import Bench, Machine
from gpu_results import Results

BUNDLED_REFERENCES = Path(__file__).resolve().parents[2] / "references"
# No check gets anywhere in less, so none is started.
LEAST_SECONDS = 10
# For the summary, after the last check has been cut off.
SPARE_SECONDS = 2
# On a null GPU with data, the CPU does the work that the timeouts leave to a GPU.
NULL_GPU_SLOWDOWN = 10
PR_SET_PDEATHSIG = 1
UNFINISHED = 3


def parse() -> argparse.Namespace:
    names = [check.name for check in CHECKS]
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default="gpu-check", help="the results' folder [default: gpu-check]")
    add("--seconds", type=float, default=150, help="when this call ends [default: 150]")
    add("--only", nargs="+", choices=names, metavar="CHECK", help=f"some of: {', '.join(names)}")
    add("--references", type=Path, help="as gpu_references.py writes them [default: the bundle's]")
    add("--vllm", metavar="PYTHON", help="an interpreter with vLLM, if this one lacks it")
    return parser.parse_args()


def main() -> int:
    options = parse()
    deadline = time.monotonic() - _seconds_since_start() + options.seconds - SPARE_SECONDS
    try:
        machine = Machine.find(options.vllm)
        results = Results(options.out.resolve(), machine.identity())
    except CheckError as error:
        sys.exit(f"error: {error}")
    print(machine, flush=True)

    references = options.references or BUNDLED_REFERENCES
    if not references.exists():
        references = results.folder / "references"
    chosen = [check for check in CHECKS if not options.only or check.name in options.only]
    # A check that has been cut off twice must not keep the others from ever running.
    for check in sorted(chosen, key=lambda check: results.attempts(check.name) >= 2):
        if not results.is_done(check.name) and deadline - time.monotonic() >= LEAST_SECONDS:
            attempt(check, machine, references.resolve(), results, deadline)

    left = [check.name for check in chosen if not results.is_done(check.name)]
    counts = results.counts([check.name for check in chosen])
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.items()) or "No results")
    print(f"They are in {results.path}")
    if left:
        print(f"Run it again for: {', '.join(left)}")
    return 1 if counts["FAILED"] else UNFINISHED if left else 0


def attempt(
    check: Check, machine: Machine, references: Path, results: Results, deadline: float
) -> None:
    """Runs a check in a process group of its own, until its timeout or the call's deadline."""
    report = results.start(check.name)
    timeout = check.seconds * (NULL_GPU_SLOWDOWN if machine.is_null() else 1)
    seconds = min(timeout, deadline - time.monotonic())
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(check.name, machine, Path(scratch).resolve(), references, results)

        def run() -> None:
            _end_with_parent()
            try:
                check.run(report, bench)
            except CheckError as error:
                report.say("FAILED", check.name, str(error))
            except Exception:
                report.say("FAILED", check.name, traceback.format_exc())

        process = multiprocessing.get_context("fork").Process(target=run, daemon=True)
        process.start()
        process.join(seconds)
        status = process.exitcode
        process.terminate()
        process.join()

    if status is None and seconds < timeout:
        print(f"{check.name} is cut off by the end of this call", flush=True)
        return
    if status is None:
        report.say("FAILED", check.name, f"it takes more than {timeout} s; see {bench.log}")
    elif status != 0:
        report.say("FAILED", check.name, f"its process ended with status {status}")
    results.finish(check.name)


def _seconds_since_start() -> float:
    """Of this process, whose import of torch can take a cold machine half a minute."""
    ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")


def _end_with_parent() -> None:
    """On SIGTERM, which the parent's death also sends, kills all that this process has started."""
    os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, lambda *_: os.killpg(os.getpid(), signal.SIGKILL))
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)


if __name__ == "__main__":
    sys.exit(main())
