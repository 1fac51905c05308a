"""The installed command on one model, each time in a run folder of its own."""

import json
import os
import subprocess
import tempfile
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
ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}
STAND_IN_REWARD = {"rl.shaping.function": f"{Path(__file__).parent}/stand_in_reward.py:arbitrary"}


class CheckError(Exception):
    """A program failed, or a result is wrong."""


@dataclass(frozen=True)
class Runs:
    scratch: Path
    settings: Settings = field(default_factory=dict)
    config: Path | None = None
    # Added to that of this process.
    environment: dict[str, str] = field(default_factory=dict)
    # A file that gets what programs write to stderr, as they write it.
    log: Path | None = None

    def __or__(self, settings: Settings) -> "Runs":
        return replace(self, settings=self.settings | settings)

    def new_folder(self) -> Path:
        """It has an empty config, and a task to evaluate on. The run goes into `run` in it."""
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        (folder / "run.toml").touch()
        (folder / "task.json").write_text(json.dumps(TASK))
        return folder

    def arguments(self, folder: Path) -> list[str]:
        own = {"run.dir": folder / "run"}
        if self.config is None:
            own["eval.tasks"] = folder / "task.json"
        pairs = (own | self.settings).items()
        overrides = [f"--set={key}={_toml(value)}" for key, value in pairs]
        return [str(self.config or folder / "run.toml"), *overrides]

    def run(self, command: str, folder: Path | None = None, arguments: Iterable[str] = ()) -> Path:
        """Returns the run folder."""
        folder = folder or self.new_folder()
        self.output([*COMMAND, command, *self.arguments(folder), *arguments])
        return folder / "run"

    def plan(self, *flags: str) -> dict[str, Any]:
        line = [*COMMAND, "plan", "--json", *flags, *self.arguments(self.new_folder())]
        return dict(json.loads(self.output(line)))

    def samples(self) -> list[dict[str, Any]]:
        """The traces' `input_ids`, and which of them are `trained`."""
        traces, model = self.settings["sft.data"], self.settings["model.name"]
        lines = self.output([*COMMAND, "mask", str(traces), f"--model={model}", "--json"])
        return [json.loads(line) for line in lines.splitlines()]

    def output(self, line: list[str], stdin: str = "") -> str:
        """What the program prints. A fallback counts as a failure."""
        done = self.complete(line, stdin)
        check_log(done.returncode, done.stderr)
        return done.stdout

    def complete(self, line: list[str], stdin: str = "") -> subprocess.CompletedProcess[str]:
        with self.log.open("a+b") if self.log else tempfile.TemporaryFile() as log:
            start = log.tell()
            done = subprocess.run(
                line,
                cwd=self.scratch,
                env=os.environ | self.environment,
                input=stdin,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
            log.seek(start)
            done.stderr = log.read().decode(errors="replace")
        return done


def check_log(status: int, log: str) -> None:
    if status != 0:
        raise CheckError(f"it ended with status {status}: {log[-2000:]}")
    fallbacks = [line for line in log.splitlines() if any(words in line for words in FALLBACKS)]
    if fallbacks:
        raise CheckError("\n".join(fallbacks))


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(each)}" for key, each in value.items()) + "}"
    return json.dumps(value, default=str)
