"""A fork server: a process that does its slow imports once, and then forks a child on each request.

The sandbox's warm parent and the parent of the environment workers are both fork servers. The
sandbox embeds this file and runs it in a Python that may not have `arc_train` installed, so it
imports only the standard library.

The client, `sandbox/src/fork_server.rs`, passes a socket as stdin. Each message on it is JSON. The
server first sends a greeting, and then answers two kinds of request:

- `{"fork": arguments}`, with descriptors attached. The reply is the new child's process id.
- `{"reap": pid}`. The reply is the child's exit status, or minus the signal that ended it.

When the socket closes, even because the client was killed, the server ends all of its children.
"""

import contextlib
import json
import os
import signal
import socket
from collections.abc import Callable
from typing import Any, NoReturn

# These two limits equal those of the client.
MAX_MESSAGE_BYTES = 1 << 16
MAX_DESCRIPTORS = 3

# What a child runs. It takes the fork request's arguments and descriptors.
ChildMain = Callable[[Any, list[int]], None]


class ForkServer:
    def __init__(self) -> None:
        """Takes the socket away from stdin, so that no other code can read a request."""
        self._socket = socket.socket(fileno=os.dup(0))
        with open(os.devnull, "rb") as empty:
            os.dup2(empty.fileno(), 0)
        self._children: set[int] = set()

    def send(self, message: object) -> None:
        self._socket.send(json.dumps(message, ensure_ascii=False).encode(errors="replace"))

    def serve(self, child_main: ChildMain) -> None:
        """Sends `{}` as the greeting, and answers requests until the client is gone."""
        try:
            with contextlib.suppress(OSError):
                self.send({})
                self._answer_requests(child_main)
        finally:
            for pid in self._children:
                kill_and_wait(pid)

    def _answer_requests(self, child_main: ChildMain) -> None:
        while True:
            message, descriptors, _, _ = socket.recv_fds(
                self._socket, MAX_MESSAGE_BYTES, MAX_DESCRIPTORS
            )
            if not message:
                return

            request = json.loads(message)
            if "reap" in request:
                self._children.remove(request["reap"])
                self.send(kill_and_wait(request["reap"]))
            else:
                self.send(self._fork(child_main, request["fork"], descriptors))

    def _fork(self, child_main: ChildMain, arguments: object, descriptors: list[int]) -> int:
        pid = os.fork()
        if pid == 0:
            self._run_child(child_main, arguments, descriptors)

        self._children.add(pid)
        for descriptor in descriptors:
            os.close(descriptor)
        return pid

    def _run_child(
        self, child_main: ChildMain, arguments: object, descriptors: list[int]
    ) -> NoReturn:
        """Exits however `child_main` ends, as a child must never return into the server's loop."""
        try:
            self._socket.close()
            # The child leads a process group, so that whatever it starts can be killed with it.
            os.setpgid(0, 0)
            child_main(arguments, descriptors)
        finally:
            os._exit(1)


def kill_and_wait(pid: int) -> int:
    """Kills a child and its process group. Returns the child's exit status, or minus the signal
    that ended it."""
    # The child goes first, so that it can start nothing more after its group has been killed.
    with contextlib.suppress(OSError):
        os.kill(pid, signal.SIGKILL)
    with contextlib.suppress(OSError):
        os.killpg(pid, signal.SIGKILL)

    _, wait_status = os.waitpid(pid, 0)
    return os.waitstatus_to_exitcode(wait_status)
