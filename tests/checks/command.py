"""Runs the installed `arc-train` command with given settings, in a new folder each time."""

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from workloads import COMMAND

# Values by dotted config key, such as {"sft.steps": 2}. Each becomes a `--set` flag.
Settings = dict[str, Any]

TASK = {"train": [{"input": [[1, 2]], "output": [[2, 1]]}], "test": [{"input": [[3, 4]]}]}
# After any of these warnings the command continues on a slower path, which is not the path that a
# check means to test.
FALLBACK_WARNINGS = [
    "replaced by its plain twin",
    "cannot load the Triton",
    "attention is not used",
    "without CUDA graphs",
    "memory is short",
]
ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}
STAND_IN_REWARD = {"rl.shaping.function": f"{Path(__file__).parent}/stand_in_reward.py:arbitrary"}


class CheckError(Exception):
    """A program failed, or a result is wrong."""


@dataclass(frozen=True)
class Runs:
    """The settings and environment for runs of the command. `runs | {...}` adds settings."""

    # The working directory of every command, and the parent of the runs' folders.
    scratch: Path
    settings: Settings = field(default_factory=dict)
    # The config file. Without one, the runs use an empty config.
    config: Path | None = None
    # Environment variables to add to those of this process.
    environment: dict[str, str] = field(default_factory=dict)
    # A file that receives each program's stderr while the program runs.
    log: Path | None = None

    def __or__(self, settings: Settings) -> "Runs":
        return replace(self, settings=self.settings | settings)

    def with_model_from_the_hub(self) -> "Runs":
        """Links the model's folder into a hub cache of its own, and names the model by a hub id.

        `eval` identifies such a model by its commit. For a folder it would read all the weights.
        """
        cache = Path(tempfile.mkdtemp(dir=self.scratch))
        repository = cache / "models--checks--model"
        commit = "0" * 40
        shutil.copytree(
            self.settings["model.name"], repository / "snapshots" / commit, copy_function=os.link
        )
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(commit)

        environment = self.environment | {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}
        return replace(self, environment=environment) | {"model.name": "checks/model"}

    def new_folder(self) -> Path:
        """Creates a folder with an empty config and one task. The run goes into `FOLDER/run`."""
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        (folder / "run.toml").touch()
        (folder / "task.json").write_text(json.dumps(TASK))
        return folder

    def arguments(self, folder: Path) -> list[str]:
        """The config's path and the `--set` flags, for a run in a folder from `new_folder`."""
        defaults = {"run.dir": folder / "run"}
        if self.config is None:
            defaults["eval.tasks"] = folder / "task.json"
        settings = defaults | self.settings
        overrides = [f"--set={key}={_toml(value)}" for key, value in settings.items()]
        return [str(self.config or folder / "run.toml"), *overrides]

    def run(self, command: str, folder: Path | None = None, arguments: Iterable[str] = ()) -> Path:
        """Runs a subcommand such as `sft`, and returns the run folder."""
        folder = folder or self.new_folder()
        self.output([*COMMAND, command, *self.arguments(folder), *arguments])
        return folder / "run"

    def plan(self, *flags: str) -> dict[str, Any]:
        line = [*COMMAND, "plan", "--json", *flags, *self.arguments(self.new_folder())]
        return dict(json.loads(self.output(line)))

    def samples(self) -> list[dict[str, Any]]:
        """Tokenizes `sft.data`. Each sample has `input_ids`, and the loss mask `trained`."""
        traces = self.settings["sft.data"]
        model = self.settings["model.name"]
        printed = self.output([*COMMAND, "mask", str(traces), f"--model={model}", "--json"])
        return [json.loads(line) for line in printed.splitlines()]

    def output(self, line: list[str], stdin: str = "") -> str:
        """Runs any program and returns its stdout. A failure or a fallback raises `CheckError`."""
        done = self.complete(line, stdin)
        check_log(done.returncode, done.stderr)
        return done.stdout

    def complete(self, line: list[str], stdin: str = "") -> subprocess.CompletedProcess[str]:
        """Runs any program to its end, without checking the result."""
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
    """Raises `CheckError` if the exit status is not 0, or the log has a fallback warning."""
    if status != 0:
        raise CheckError(f"the program exited with status {status}: {log[-2000:]}")
    fallbacks = [
        line for line in log.splitlines() if any(warning in line for warning in FALLBACK_WARNINGS)
    ]
    if fallbacks:
        raise CheckError("\n".join(fallbacks))


def _toml(value: object) -> str:
    """A TOML literal. JSON's syntax serves for everything but tables."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value, default=str)
