"""Runs the `arc-train` command in a subprocess for a Python caller, and shows its progress.

A subprocess frees its GPU memory when it ends, can start several ranks, and cannot crash a
notebook's kernel. It prints its results on stdout, and reports progress and errors as events on
stderr. `cli/src/events.rs` describes the events.
"""

import io
import json
import os
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from tqdm.auto import tqdm

from arc_train.errors import BadInput
from arc_train.records import Metrics

OnStep = Callable[[Metrics], object]

# On stderr, the rest of a line after this character is an event in JSON.
EVENT_SEPARATOR = "\x1e"
BAD_INPUT_STATUS = 2


def run_command(arguments: list[str], on_step: OnStep | None = None) -> list[Any]:
    """Runs the command to its end, and returns the JSON value of each line on its stdout."""
    command = [sys.executable, "-P", "-m", "arc_train", *arguments]
    monitor = _Monitor()
    with (
        tempfile.TemporaryFile() as stdout,
        subprocess.Popen(
            command,
            env=os.environ | {"ARC_TRAIN_EVENTS": "1"},
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=subprocess.PIPE,
            # The terminal's Ctrl-C then reaches only us, so the subprocess gets a single signal.
            start_new_session=True,
        ) as process,
    ):
        assert process.stderr
        stderr = io.TextIOWrapper(process.stderr, "utf-8", errors="replace", newline="")
        try:
            monitor.follow(stderr, on_step)
        except BaseException:
            _stop(process, monitor, stderr)
            raise
        finally:
            monitor.close_bar()

        if status := process.wait():
            raise monitor.exception_for(status)
        stdout.seek(0)
        return [json.loads(line) for line in stdout]


def _stop(process: subprocess.Popen[bytes], monitor: "_Monitor", stderr: Iterable[str]) -> None:
    """Asks the process to save and exit, and waits. A second Ctrl-C kills it at once."""
    try:
        process.terminate()
        monitor.follow(stderr, on_step=None)
        process.wait()
    finally:
        process.kill()


class _Monitor:
    """Reads the subprocess's stderr. Draws a progress bar, and remembers the cause of a failure."""

    def __init__(self) -> None:
        self.bar: Any = None
        self.first_error: dict[str, Any] | None = None
        self.last_lines: deque[str] = deque(maxlen=5)

    def follow(self, stderr: Iterable[str], on_step: OnStep | None) -> None:
        """Passes ordinary text through and handles events, until stderr is closed."""
        for line in stderr:
            text, _, event_json = line.partition(EVENT_SEPARATOR)
            if text:
                self.last_lines.append(text)
                tqdm.write(text, sys.stderr, end="")

            # A process that is killed may leave half an event.
            if event_json.endswith("}\n"):
                event = json.loads(event_json)
                self.handle(event)
                if on_step and event.get("metrics"):
                    on_step(event["metrics"])

    def handle(self, event: dict[str, Any]) -> None:
        match event["event"]:
            case "begin":
                self.close_bar()
                self.bar = tqdm(desc=event["title"], initial=event["done"], total=event["total"])
            case "advance" if self.bar is not None:
                self.bar.set_postfix_str(event["status"], refresh=False)
                self.bar.update(event["done"] - self.bar.n)
            case "end":
                self.close_bar()
            case "error":
                # If several ranks fail, the first error is the cause of the others.
                self.first_error = self.first_error or event

    def close_bar(self) -> None:
        if self.bar is not None:
            self.bar.close()
            self.bar = None

    def exception_for(self, status: int) -> Exception:
        """The exception to raise for a non-zero exit status."""
        if self.first_error is not None:
            cause = self.first_error["cause"]
            hint = self.first_error["hint"]
            if status == BAD_INPUT_STATUS:
                return BadInput(cause, hint or "")
            return RuntimeError(f"{cause}\nhint: {hint}" if hint else cause)

        last_output = "".join(self.last_lines).rstrip()
        if status == BAD_INPUT_STATUS:
            # The argument parser prints its errors as text, without an event.
            cause = last_output.removeprefix("error: ").partition("\n")[0]
            return BadInput(cause, "`arc-train reference commands` describes the flags")
        return RuntimeError(f"arc-train ended with status {status}, after:\n{last_output}")
