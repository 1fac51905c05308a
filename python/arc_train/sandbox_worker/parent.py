"""The warm parent: a fork server that has imported numpy, and whose children become sessions.

The parent never sees a puzzle or any model's code, so a child inherits nothing of other sessions.
"""

import functools
import json
import os
import shutil
import sys
import traceback

import numpy as np

from ..fork_server import ForkServer
from .confinement import Limits, confine
from .session import CHANNEL_FD, serve_session

# A child closes every inherited descriptor below this number, except for its own four.
DESCRIPTOR_CEILING = 1 << 12


def main(scratch_root: str | None = None) -> None:
    """`scratch_root` holds the sessions' scratch folders. It is removed here, and not only by Rust,
    so that a trainer that is killed leaves no files."""
    server = ForkServer()
    # `python -c` adds "" to the path, which would make a session import from its scratch folder.
    sys.path[:] = [folder for folder in sys.path if folder]
    warm_up()

    try:
        server.serve(functools.partial(run_child, parent_pid=os.getpid()))
    finally:
        if scratch_root:
            shutil.rmtree(scratch_root, ignore_errors=True)


def warm_up() -> None:
    """Triggers the lazy imports that nearly every session needs, so that they happen only once."""
    np.random.seed(0)
    repr(np.zeros((2, 2)))
    traceback.format_exception(ValueError())


def run_child(limits: Limits, descriptors: list[int], parent_pid: int) -> None:
    channel, output, *landlock_rulesets = descriptors
    try:
        confine(limits, landlock_rulesets, parent_pid)
    except (OSError, ValueError) as error:
        os.write(channel, json.dumps({"error": str(error)}).encode() + b"\n")
        return

    arrange_descriptors(channel, output)
    serve_session()


def arrange_descriptors(channel: int, output: int) -> None:
    """Leaves four descriptors open: an empty stdin, stdout, stderr and the channel."""
    empty_pipe, write_end = os.pipe()
    os.close(write_end)

    os.dup2(empty_pipe, 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.dup2(channel, CHANNEL_FD)
    os.closerange(CHANNEL_FD + 1, DESCRIPTOR_CEILING)
