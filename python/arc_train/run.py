"""`Run`, which runs the stages of training from Python by starting the `arc-train` command."""

import json
import os
import pathlib
import tempfile
from collections.abc import Iterator, Mapping
from typing import cast

from arc_train.arguments import StrPath, to_json
from arc_train.command import OnStep, run_command
from arc_train.errors import BadInput
from arc_train.records import Evaluation, Metrics, Plan, Submitted, Trace, Yield


class Run:
    """A training run, described by a TOML config. Each method runs the command of the same name.

    Each keyword overrides keys in one section of the config, as in `rl={"steps": 3}`.

    A stage resumes where it stopped. On Ctrl-C or an exception in `on_step`, the stage saves its
    last complete step, and the exception is then raised.
    """

    def __init__(self, config: StrPath, /, **overrides: Mapping[str, object]) -> None:
        self._config = os.fspath(config)
        builtin_overrides = json.loads(to_json(overrides))
        self._set_flags = [f"--set={assignment}" for assignment in _assignments(builtin_overrides)]

    def plan(
        self, *, gpu: str | int | None = None, gpus: int | None = None, nodes: int | None = None
    ) -> Plan:
        """Checks the config and its data, and estimates memory and time, without training.

        `gpu` is a GPU's name, such as "h100", or its memory in GiB. `gpus` is the number per node.
        """
        flags = _flags(gpu=gpu, gpus=gpus, nodes=nodes)
        return cast(Plan, self._run("plan", "--json", *flags)[0])

    def distill(self, *, checkpoint: StrPath | None = None) -> Yield:
        """Collects traces from the teacher. With `checkpoint`, that checkpoint is the teacher."""
        return cast(Yield, self._run("distill", "--json", *_flags(checkpoint=checkpoint))[0])

    def sft(self, *, on_step: OnStep | None = None) -> Metrics:
        """Runs SFT, and returns the last step's metrics. `on_step` gets each step's metrics."""
        return cast(Metrics, self._run("sft", "--json", on_step=on_step)[0])

    def rl(self, *, on_step: OnStep | None = None, from_step: int | None = None) -> Metrics:
        """Runs RL, and returns the last step's metrics. `on_step` gets each step's metrics.

        `from_step` resumes from that step's checkpoint, and sets later checkpoints aside.
        """
        flags = _flags(from_step=from_step)
        return cast(Metrics, self._run("rl", "--json", *flags, on_step=on_step)[0])

    def iterate(self) -> None:
        """Runs expert iteration, with a separate run for each round."""
        self._run("iterate")

    def eval(self, *checkpoints: StrPath, versus: StrPath | None = None) -> list[Evaluation]:
        """Scores each checkpoint. By default, those of `base`, `sft` and `rl` that exist.

        `versus` is another run's folder. Its stored result comes first in the list.
        """
        flags = []
        for checkpoint in checkpoints:
            flags += _flags(checkpoint=checkpoint)
        flags += _flags(versus=versus)
        return cast(list[Evaluation], self._run("eval", "--json", *flags))

    def submit(
        self, tasks: StrPath, out: StrPath, *, minutes: float, checkpoint: StrPath | None = None
    ) -> Submitted:
        """Writes a Kaggle submission within `minutes`, by default with the last stage's model."""
        flags = _flags(tasks=tasks, out=out, minutes=minutes, checkpoint=checkpoint)
        return cast(Submitted, self._run("submit", "--json", *flags)[0])

    def play(
        self,
        player: StrPath = "explorer",
        *,
        games: StrPath | None = None,
        max_actions: int | None = None,
    ) -> list[dict[str, object]]:
        """Plays ARC-AGI-3 games. Returns each game's result, followed by the official total."""
        flags = _flags(player=player, games=games, max_actions=max_actions)
        return cast(list[dict[str, object]], self._run("play", "--json", *flags))

    def export(
        self,
        out: StrPath,
        *,
        checkpoint: StrPath | None = None,
        merge: bool = False,
        allow_lost_update: bool = False,
    ) -> None:
        """Writes a PEFT adapter, or with `merge` a whole model, by default from the last stage."""
        flags = _flags(out=out, checkpoint=checkpoint)
        if merge:
            flags.append("--merge")
        if allow_lost_update:
            flags.append("--allow-lost-update")
        self._run("export", *flags)

    def solve(
        self,
        task: Mapping[str, object],
        *,
        checkpoint: StrPath | None = None,
        env: str | None = None,
    ) -> Trace:
        """Plays one episode of a puzzle or a dataset row. `env` names one of `[envs]`."""
        with tempfile.TemporaryDirectory() as folder:
            # A task without an id is named after its file, and its name seeds the episode.
            path = pathlib.Path(folder, "task.json")
            path.write_text(to_json(task))

            flags = _flags(config=self._config, checkpoint=checkpoint, env=env)
            results = run_command(["solve", "--json", *flags, *self._set_flags, str(path)])
            return cast(Trace, results[0])

    def _run(self, *arguments: str, on_step: OnStep | None = None) -> list[object]:
        return run_command([*arguments, *self._set_flags, "--", self._config], on_step)


def _flags(**values: StrPath | float | None) -> list[str]:
    """A `--some-name=value` flag for each keyword whose value is not `None`."""
    flags = []
    for name, value in values.items():
        if value is not None:
            flags.append(f"--{name.replace('_', '-')}={value}")
    return flags


def _assignments(table: dict[str, object], prefix: str = "") -> Iterator[str]:
    """A `dotted.key=value` for each leaf, so that the section's other keys keep their values."""
    for key, value in table.items():
        dotted_key = prefix + key
        if isinstance(value, dict):
            yield from _assignments(value, f"{dotted_key}.")
        else:
            yield f"{dotted_key}={_to_toml(value, dotted_key)}"


def _to_toml(value: object, key: str) -> str:
    """Writes a value as inline TOML. `key` is only for the error message."""
    match value:
        case None:
            raise BadInput(f"`{key}` cannot be None", "leave it out, here and in the config")
        case dict():
            pairs = [
                f"{_to_toml(name, key)} = {_to_toml(item, key)}" for name, item in value.items()
            ]
            return "{" + ", ".join(pairs) + "}"
        case list():
            return "[" + ", ".join(_to_toml(item, key) for item in value) + "]"
        case float():
            # TOML writes `inf` and `nan` as Python does, and JSON does not.
            return repr(value)
        case _:
            # Strings, integers and booleans are as in JSON, except that TOML must escape DEL.
            return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
