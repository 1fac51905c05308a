"""Stores the results of `gpu-check`, so that it can resume after being killed at any moment.

`results.jsonl` is only ever appended to, in whole lines. The first line names the machine and the
build. Every other line has a `check`, and either an `event` ("started" or "done") or a finding:
`verdict`, `what`, `text` and `figures`.
"""

import fcntl
import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

from command import CheckError
from report import Figures, Report

Line = dict[str, Any]


class Results:
    def __init__(self, folder: Path, identity: dict[str, str]) -> None:
        """Refuses a folder that is in use, or whose results come from another machine or build."""
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.path = folder / "results.jsonl"
        self.file = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        try:
            fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CheckError(
                f"another call is writing {self.path}\nhint: wait for that call to end"
            ) from None

        # Drop the half line that a crash of the machine can leave.
        os.ftruncate(self.file, self.path.read_bytes().rfind(b"\n") + 1)

        lines = self._lines()
        if not lines:
            self.append(identity)
        elif lines[0] != identity:
            cause = f"{self.path} has results from {lines[0]}, but this machine has {identity}"
            raise CheckError(f"{cause}\nhint: name another folder with --out")

    def start(self, check: str) -> Report:
        """Begins an attempt. The returned report's findings replace those of earlier attempts."""
        self.append({"check": check, "event": "started"})
        return _StoredReport(self, check)

    def finish(self, check: str) -> None:
        self.append({"check": check, "event": "done"})

    def attempts(self, check: str) -> int:
        return self._lines().count({"check": check, "event": "started"})

    def is_done(self, check: str) -> bool:
        return {"check": check, "event": "done"} in self._lines()

    def findings(self, check: str) -> list[Line]:
        """The findings of the check's latest attempt."""
        found: list[Line] = []
        for line in self._lines():
            if line == {"check": check, "event": "started"}:
                found = []
            elif line.get("check") == check and "verdict" in line:
                found.append(line)
        return found

    def counts(self, checks: list[str]) -> Counter[str]:
        """How many findings of these checks have each verdict."""
        return Counter(line["verdict"] for check in checks for line in self.findings(check))

    def append(self, line: Line) -> None:
        os.write(self.file, json.dumps(line).encode() + b"\n")
        os.fsync(self.file)

    def _lines(self) -> list[Line]:
        return [json.loads(line) for line in self.path.read_text().splitlines()]


class _StoredReport(Report):
    """A report that appends each finding to the results before printing it."""

    def __init__(self, results: Results, check: str) -> None:
        super().__init__()
        self.results = results
        self.check = check

    def say(self, verdict: str, what: str, text: str, figures: Figures | None = None) -> None:
        finding = {"verdict": verdict, "what": what, "text": text, "figures": figures or {}}
        self.results.append({"check": self.check, **finding})
        super().say(verdict, what, text)
