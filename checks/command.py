"""The installed command on one model, each time in a run folder of its own."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from workloads import COMMAND

Settings = dict[str, Any]
TASK = {"train": [{"input": [[1, 2]], "output": [[2, 1]]}], "test": [{"input": [[3, 4]]}]}
# The command goes on after these warnings, but not on the path that a check is about.
FALLBACKS = ["replaced by its plain twin", "cannot load the Triton", "attention is not used"]
FALLBACKS += ["without CUDA graphs", "memory is short"]


class CheckError(Exception):
    """A program failed, or a result is wrong."""


@dataclass(frozen=True)
class Runs:
    scratch: Path
    settings: Settings = field(default_factory=dict)
    on_cpu: bool = False
    # By `time.monotonic`.
    deadline: float | None = None
    config: Path | None = None

    def __or__(self, settings: Settings) -> "Runs":
        return replace(self, settings=self.settings | settings)

    def new_folder(self) -> Path:
        """It has an empty config, and a task to evaluate on. The run goes into `run` in it."""
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        (folder / "run.toml").touch()
        (folder / "task.json").write_text(json.dumps(TASK))
        return folder

    def arguments(self, folder: Path) -> list[str]:
        own = {"run.dir": folder / "run", "eval.tasks": folder / "task.json"}
        pairs = (own | self.settings).items()
        return [str(self.config or folder / "run.toml")] + [
            f"--set={key}={json.dumps(value, default=str)}" for key, value in pairs
        ]

    def run(self, command: str, folder: Path | None = None, arguments: Iterable[str] = ()) -> Path:
        """Returns the run folder."""
        folder = folder or self.new_folder()
        self.output([*COMMAND, command, *self.arguments(folder), *arguments])
        return folder / "run"

    def plan(self) -> dict[str, Any]:
        line = [*COMMAND, "plan", "--json", *self.arguments(self.new_folder())]
        return dict(json.loads(self.output(line)))

    def samples(self) -> list[dict[str, Any]]:
        """The traces' `input_ids`, and which of them are `trained`."""
        traces, model = self.settings["sft.data"], self.settings["model.name"]
        lines = self.output([*COMMAND, "mask", str(traces), f"--model={model}", "--json"])
        return [json.loads(line) for line in lines.splitlines()]

    def output(self, line: list[str]) -> str:
        env = os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if self.on_cpu else {})
        left = None if self.deadline is None else self.deadline - time.monotonic()
        pipe = subprocess.PIPE
        with subprocess.Popen(
            line, cwd=self.scratch, env=env, stdout=pipe, stderr=pipe, text=True
        ) as process:
            try:
                printed, logged = process.communicate(timeout=left)
            except subprocess.TimeoutExpired:
                process.kill()
                raise CheckError("the time is up") from None
        fallbacks = [each for each in logged.splitlines() if any(w in each for w in FALLBACKS)]
        if process.returncode != 0 or fallbacks:
            raise CheckError(logged[-2000:] if process.returncode else "\n".join(fallbacks))
        return printed
