"""Checks the installed arc-train on a CUDA machine: parity, memory and speed, on random weights.

The script needs no network, and stores each result immediately. A call ends after `--seconds`, and
the next call resumes with the remaining checks. The exit status is 1 if a check has failed,
otherwise 3 if checks remain, and otherwise 0.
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
from gpu_machine import CheckContext, Machine
from gpu_results import Results

# scripts/gpu-bundle puts the reference gradients here. A checkout does not have this folder.
BUNDLED_REFERENCES = Path(__file__).resolve().parents[2] / "references"
# No check is started with less time than this left, because none could finish.
LEAST_SECONDS = 10
# Time kept for printing the summary after the last check has been cut off.
SPARE_SECONDS = 2
# The timeouts assume a real GPU. On a null GPU with data, the CPU does all the arithmetic.
NULL_GPU_SLOWDOWN = 10
PR_SET_PDEATHSIG = 1
UNFINISHED = 3


def parse_arguments() -> argparse.Namespace:
    names = [check.name for check in CHECKS]
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default="gpu-check", help="the results' folder [default: gpu-check]")
    add("--seconds", type=float, default=150, help="this call's time limit [default: 150]")
    add("--only", nargs="+", choices=names, metavar="CHECK", help=f"any of: {', '.join(names)}")
    add("--references", type=Path, help="a folder from gpu_references.py [default: the bundle's]")
    add("--vllm", metavar="PYTHON", help="an interpreter that has vLLM [default: the current one]")
    return parser.parse_args()


def main() -> int:
    options = parse_arguments()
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
    # A check that has been cut off twice goes last, so that the other checks get their turn.
    for check in sorted(chosen, key=lambda check: results.attempts(check.name) >= 2):
        if not results.is_done(check.name) and deadline - time.monotonic() >= LEAST_SECONDS:
            attempt(check, machine, references.resolve(), results, deadline)

    return summarise(results, [check.name for check in chosen])


def summarise(results: Results, names: list[str]) -> int:
    """Prints the totals of the named checks, and returns the exit status."""
    remaining = [name for name in names if not results.is_done(name)]
    counts = results.counts(names)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.items()) or "No results")
    print(f"The results are in {results.path}")
    if remaining:
        print(f"Run it again for: {', '.join(remaining)}")

    if counts["FAILED"]:
        return 1
    return UNFINISHED if remaining else 0


def attempt(
    check: Check, machine: Machine, references: Path, results: Results, deadline: float
) -> None:
    """Runs a check in its own process group, until the check's timeout or the call's deadline."""
    report = results.start(check.name)
    timeout = check.seconds * (NULL_GPU_SLOWDOWN if machine.is_null() else 1)
    seconds = min(timeout, deadline - time.monotonic())

    with tempfile.TemporaryDirectory() as scratch:
        context = CheckContext(check.name, machine, Path(scratch).resolve(), references, results)

        def run() -> None:
            _end_with_parent()
            try:
                check.run(report, context)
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

    # A status of None means that the check was still running when its time ran out.
    if status is None and seconds < timeout:
        print(f"{check.name} was cut off by this call's time limit", flush=True)
        return
    if status is None:
        report.say(
            "FAILED", check.name, f"the check timed out after {timeout} s; see {context.log}"
        )
    elif status != 0:
        report.say("FAILED", check.name, f"the check's process exited with status {status}")
    results.finish(check.name)


def _seconds_since_start() -> float:
    """This process's age. On a cold machine, importing torch alone can take half a minute."""
    fields_after_name = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
    start_ticks = int(fields_after_name[19])
    return time.clock_gettime(time.CLOCK_BOOTTIME) - start_ticks / os.sysconf("SC_CLK_TCK")


def _end_with_parent() -> None:
    """Makes SIGTERM, or the parent's death, kill this process and everything that it started."""
    os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, lambda *_: os.killpg(os.getpid(), signal.SIGKILL))
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)


if __name__ == "__main__":
    sys.exit(main())
