"""The request loop of a confined session. `sandbox/src/process.rs` is at the other end.

Each request and each reply is one line of JSON on the channel, a socket.
"""

import json
import signal
from typing import Any, BinaryIO

from .notebook import Notebook, to_json_data

CHANNEL_FD = 3


class Channel:
    def __init__(self, reader: BinaryIO, writer: BinaryIO) -> None:
        self._reader = reader
        self._writer = writer
        # Bound early, so that a cell which patches `json` by accident does not break its session.
        self._decode = json.JSONDecoder().decode
        self._encode = json.JSONEncoder(allow_nan=False).encode

    def exchange(self, message: dict[str, Any]) -> dict[str, Any]:
        """Sends a message to Rust, and returns Rust's next message."""
        self._writer.write(self._encode(message).encode() + b"\n")
        self._writer.flush()
        return dict(self._decode(self._reader.readline().decode()))

    def ask(self, question: object) -> dict[str, Any]:
        """The session's `_ask`: puts a question to Rust in the middle of a cell."""
        try:
            # The time limit's signal must not interrupt between the question and its answer.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPROF])
            return self.exchange({"ask": to_json_data(question)})
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])


def serve_session() -> None:
    with open(CHANNEL_FD, "rb") as reader, open(CHANNEL_FD, "wb", closefd=False) as writer:
        channel = Channel(reader, writer)
        notebook = Notebook(channel.ask)

        # An empty first message tells Rust that this process is confined.
        setup = channel.exchange({})
        notebook.set_up(setup["variables"], setup["seed"], setup["module_name"])

        reply: dict[str, Any] = {}
        while True:
            request = channel.exchange(reply)
            reply = notebook.answer(request)
