"""The parent of the workers: a fork server that `envs/src/workers/process.rs` starts.

Its one argument is JSON that says what the workers run: either the arguments of `EnvCode`, or
`{"shaping": name}`. Each worker gets a socket, and answers each line of JSON on it with another.
"""

import contextlib
import ctypes
import functools
import json
import os
import socket
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn, Protocol

from arc_train.envs.loading import EnvCode
from arc_train.envs.shaping import ShapingWorker
from arc_train.envs.worker import EnvWorker, error_reply
from arc_train.errors import BadInput
from arc_train.fork_server import ForkServer, kill_and_wait

PR_SET_CHILD_SUBREAPER = 36


class Worker(Protocol):
    def answer(self, request: dict[str, Any]) -> Mapping[str, object]: ...


def main() -> NoReturn:
    server = ForkServer()
    # A process that the user's code detaches then becomes our child, so that we can end it.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)

    try:
        make_worker = load(json.loads(sys.argv[1]))
    except BadInput as error:
        server.send(error_reply(error))
    else:
        server.serve(functools.partial(run_worker, make_worker))

    end_detached_processes()
    # A normal exit would wait for any threads that the user's modules have started.
    os._exit(0)


def load(description: dict[str, Any]) -> Callable[[], Worker]:
    """Imports the code that all workers share. Returns what makes a worker, after the fork."""
    if "shaping" in description:
        return lambda: ShapingWorker(description["shaping"])

    code = EnvCode(**description)
    return lambda: EnvWorker(code)


def run_worker(make_worker: Callable[[], Worker], _: object, descriptors: list[int]) -> None:
    channel = socket.socket(fileno=descriptors[0])
    channel.set_inheritable(False)
    try:
        worker = make_worker()
        for line in channel.makefile("rb"):
            reply = json.dumps(worker.answer(json.loads(line)), ensure_ascii=False)
            channel.sendall(reply.encode(errors="replace") + b"\n")
    except ConnectionError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        # Exit with the socket still open. Rust kills a worker as soon as its socket closes, and
        # would then report its own signal in place of this status.
        os._exit(1)


def end_detached_processes() -> None:
    # Killing a process makes its own children ours, so this repeats until none is left.
    while pids := child_pids():
        for pid in pids:
            kill_and_wait(pid)


def child_pids() -> list[int]:
    parent_line = f"\nPPid:\t{os.getpid()}\n".encode()
    pids = []
    for status_file in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            if parent_line in status_file.read_bytes():
                pids.append(int(status_file.parent.name))
    return pids


if __name__ == "__main__":
    main()
