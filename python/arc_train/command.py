"""Runs the `arc-train` command for a Python caller, and shows its progress.

A process of its own gives its GPU memory back when it ends, can start ranks, and cannot take a
notebook's kernel down with it. `cli/src/events.rs` describes what it reports.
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

EVENT = "\x1e"
BAD_INPUT = 2


def run_command(arguments: list[str], on_step: OnStep | None = None) -> list[Any]:
    """The lines of JSON that it prints."""
    line, display = [sys.executable, "-P", "-m", "arc_train", *arguments], _Display()
    with (
        tempfile.TemporaryFile() as printed,
        # In a session of its own, Ctrl-C reaches it only through us, and so only once.
        subprocess.Popen(
            line,
            env=os.environ | {"ARC_TRAIN_EVENTS": "1"},
            stdin=subprocess.DEVNULL,
            stdout=printed,
            stderr=subprocess.PIPE,
            start_new_session=True,
        ) as process,
    ):
        assert process.stderr
        log = io.TextIOWrapper(process.stderr, "utf-8", errors="replace", newline="")
        try:
            display.follow(log, on_step)
        except BaseException:
            _stop(process, lambda: display.follow(log, None))
            raise
        finally:
            display.close_bar()
        if status := process.wait():
            raise display.failure(status)
        printed.seek(0)
        return [json.loads(each) for each in printed]


def _stop(process: subprocess.Popen[bytes], follow: Callable[[], None]) -> None:
    """Lets it save. A second Ctrl-C ends it at once."""
    try:
        process.terminate()
        follow()
        process.wait()
    finally:
        process.kill()


class _Display:
    def __init__(self) -> None:
        self.bar: Any = None
        self.error: dict[str, Any] | None = None
        self.last_lines: deque[str] = deque(maxlen=5)

    def follow(self, log: Iterable[str], on_step: OnStep | None) -> None:
        for line in log:
            text, _, data = line.partition(EVENT)
            if text:
                self.last_lines.append(text)
                tqdm.write(text, sys.stderr, end="")
            # A process that is killed may leave half an event.
            if data.endswith("}\n"):
                self.show(event := json.loads(data))
                if on_step and event.get("metrics"):
                    on_step(event["metrics"])

    def show(self, event: dict[str, Any]) -> None:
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
                # Among ranks, the first to fail has the cause.
                self.error = self.error or event

    def close_bar(self) -> None:
        if self.bar is not None:
            self.bar.close()
            self.bar = None

    def failure(self, status: int) -> Exception:
        said = "".join(self.last_lines).rstrip()
        if self.error is None and status == BAD_INPUT:
            # The parser of arguments reports for itself.
            cause = said.removeprefix("error: ").partition("\n")[0]
            return BadInput(cause, "`arc-train reference commands` describes the flags")
        if self.error is None:
            return RuntimeError(f"arc-train ended with status {status}, after:\n{said}")
        cause, hint = self.error["cause"], self.error["hint"]
        if status == BAD_INPUT:
            return BadInput(cause, hint or "")
        return RuntimeError(f"{cause}\nhint: {hint}" if hint else cause)
