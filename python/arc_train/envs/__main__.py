"""The fork server. It imports the user's modules once, and forks a worker on each request.

Its stdin is the socket of `sandbox/src/fork_server.rs`. When that closes, it ends all workers.
"""

import contextlib
import ctypes
import json
import os
import signal
import socket
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from arc_train.envs.worker import Code, Worker, encode, failure
from arc_train.errors import BadInput

PR_SET_CHILD_SUBREAPER = 36


def main() -> NoReturn:
    control = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # A process that a tool has detached then becomes a child of this one, and so can be ended.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    workers: set[int] = set()
    try:
        code = Code(**json.loads(sys.argv[1]))
        control.send(b"{}")
        with contextlib.suppress(OSError):
            serve(control, code, workers)
    except BadInput as error:
        control.send(encode(failure(error)))
    for pid in workers:
        end(pid)
    while orphans := children():
        for pid in orphans:
            end(pid)
    # Threads that the user's modules started must not keep it alive.
    os._exit(0)


def serve(control: socket.socket, code: Code, workers: set[int]) -> None:
    while True:
        request, fds, _, _ = socket.recv_fds(control, 1024, 1)
        if not request:
            return
        if not fds:
            workers.remove(pid := json.loads(request)["reap"])
            control.send(encode(end(pid)))
            continue
        with socket.socket(fileno=fds[0]) as channel:
            if (pid := os.fork()) == 0:
                control.close()
                work(channel, code)
        workers.add(pid)
        # In a group of its own, whatever it starts ends with it.
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)
        control.send(encode(pid))


def work(channel: socket.socket, code: Code) -> NoReturn:
    try:
        channel.set_inheritable(False)
        worker = Worker(code)
        for line in channel.makefile("rb"):
            channel.sendall(encode(worker.answer(json.loads(line))) + b"\n")
    except ConnectionError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def children() -> list[int]:
    found = []
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            if f"\nPPid:\t{os.getpid()}\n".encode() in status.read_bytes():
                found.append(int(status.parent.name))
    return found


def end(pid: int) -> int:
    """Returns its exit status, or minus the signal that ended it."""
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(OSError):
            kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


if __name__ == "__main__":
    main()
