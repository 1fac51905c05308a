"""The folder of `gpu-check`'s results, which a kill at any moment leaves fit to go on from.

`results.jsonl` only grows, by whole lines. The first names the machine and the build. Each other
line has a `check`, and either an `event` ("started" or "done") or a `verdict` with `what`, `text`
and `figures`.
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
        """Refuses a folder that is in use, or whose results are of another machine or build."""
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.path = folder / "results.jsonl"
        self.file = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        try:
            fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CheckError(f"another call is writing {self.path}\nhint: wait for it") from None

        # A crash of the machine can leave half a line.
        os.ftruncate(self.file, self.path.read_bytes().rfind(b"\n") + 1)
        if not self._lines():
            self.append(identity)
        elif (earlier := self._lines()[0]) != identity:
            cause = f"{self.path} is of {earlier}, and this is {identity}"
            raise CheckError(f"{cause}\nhint: name another folder with --out")

    def start(self, check: str) -> Report:
        """The report stores each finding. They take the place of an earlier attempt's."""
        self.append({"check": check, "event": "started"})
        return _StoredReport(self, check)

    def finish(self, check: str) -> None:
        self.append({"check": check, "event": "done"})

    def attempts(self, check: str) -> int:
        return self._lines().count({"check": check, "event": "started"})

    def is_done(self, check: str) -> bool:
        return {"check": check, "event": "done"} in self._lines()

    def findings(self, check: str) -> list[Line]:
        """Those of its last attempt."""
        found: list[Line] = []
        for line in self._lines():
            if line == {"check": check, "event": "started"}:
                found = []
            elif line.get("check") == check and "verdict" in line:
                found.append(line)
        return found

    def counts(self, checks: list[str]) -> Counter[str]:
        return Counter(line["verdict"] for check in checks for line in self.findings(check))

    def append(self, line: Line) -> None:
        os.write(self.file, json.dumps(line).encode() + b"\n")
        os.fsync(self.file)

    def _lines(self) -> list[Line]:
        return [json.loads(line) for line in self.path.read_text().splitlines()]


class _StoredReport(Report):
    def __init__(self, results: Results, check: str) -> None:
        super().__init__()
        self.results = results
        self.check = check

    def say(self, verdict: str, what: str, text: str, figures: Figures | None = None) -> None:
        finding = {"verdict": verdict, "what": what, "text": text, "figures": figures or {}}
        self.results.append({"check": self.check, **finding})
        super().say(verdict, what, text)
